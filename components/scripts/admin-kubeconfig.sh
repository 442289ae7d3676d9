# shellcheck shell=bash
# Prints the administrator's kubeconfig, or nothing if there is no cluster yet.

check() {
  ! is_in_cluster || cat /etc/kubernetes/admin.conf
}

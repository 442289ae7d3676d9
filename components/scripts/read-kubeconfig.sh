# shellcheck shell=bash
# Prints the administrator's kubeconfig, with the address at which Pulumi reaches the API server.

apply() {
  cp /etc/kubernetes/admin.conf kubeconfig
  kubectl --kubeconfig kubeconfig config set-cluster kubernetes --server "$SERVER" >&2
  cat kubeconfig
}

check() {
  [[ -e /etc/kubernetes/admin.conf ]] || differs "/etc/kubernetes/admin.conf is gone"
}

remove() {
  :
}

# shellcheck shell=bash
# The control plane. kubeadm makes and keeps the cluster's CA.
taint=node-role.kubernetes.io/control-plane

apply() {
  kubeadm_once init --skip-token-print
  systemctl start kubelet
  # With certificates that have run out, the API server is no use until the next step renews them.
  openssl x509 -noout -checkend 0 -in /etc/kubernetes/pki/apiserver.crt >/dev/null || return 0
  wait_for_api
  if [[ $TRAINING != true ]]; then
    as_admin taint node "$NODE" "$taint:NoSchedule" --overwrite >&2
  elif [[ $(as_admin get node "$NODE" -o 'jsonpath={.spec.taints}') == *"$taint"* ]]; then
    as_admin taint node "$NODE" "$taint-" >&2
  fi
}

check() {
  [[ -e /var/lib/zerolab/kubeadm ]] || differs "kubeadm init has not been completed"
  systemctl is-active --quiet kubelet || differs "kubelet is not running"
}

remove() {
  leave_cluster
}

# shellcheck shell=bash
# Renews the control plane's certificates if they are due, and prints the administrator's
# kubeconfig, with the address at which Pulumi reaches the API server.
pending=/var/lib/zerolab/certificates-pending
# They last a year, and kubeadm renews them all together.
certificates=(/etc/kubernetes/pki/{apiserver*,front-proxy-client,etcd/{server,peer}}.crt)
# The one in the stack's kubeconfig, which a renewal by hand leaves as it is.
handed_out=/var/lib/zerolab/stack-kubeconfig.crt

lasts_for_days() {
  local file
  for file in "${certificates[@]}"; do
    openssl x509 -noout -checkend $(($1 * 86400)) -in "$file" >/dev/null || return 1
  done
}

restart_control_plane() {
  local name container
  for name in etcd kube-apiserver kube-controller-manager kube-scheduler; do
    for container in $(ctr -n k8s.io containers list --quiet "labels.\"io.kubernetes.container.name\"==$name"); do
      # kubelet starts it again. One that ended earlier has no task.
      ctr -n k8s.io tasks kill --signal KILL "$container" 2>/dev/null || true
    done
  done
}

apply() {
  lasts_for_days "$RENEW_DAYS" || write "$pending" </dev/null
  if [[ -e $pending ]]; then
    kubeadm_config >kubeadm.yaml
    kubeadm certs renew all --config kubeadm.yaml >&2
    restart_control_plane
    rm "$pending"
  fi
  wait_for_api
  cp /etc/kubernetes/admin.conf kubeconfig
  kubectl --kubeconfig kubeconfig config set-cluster kubernetes --server "$SERVER" >&2
  sed -n 's/^ *client-certificate-data: //p' kubeconfig | base64 --decode | write "$handed_out"
  cat kubeconfig
}

check() {
  local config
  config=$(kubeadm_config)
  [[ -e /etc/kubernetes/admin.conf ]] ||
    finding by-hand /etc/kubernetes/admin.conf present "" \
      "printf '%s\n' ${config@Q} >/run/kubeadm.yaml && kubeadm init phase kubeconfig admin --config /run/kubeadm.yaml"
  warn_of_expiry due "${certificates[@]}" "$handed_out"
  warn_of_expiry warning /etc/kubernetes/pki/ca.crt
}

remove() {
  :
}

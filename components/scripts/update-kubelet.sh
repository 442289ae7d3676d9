# shellcheck shell=bash
# Brings a node of the cluster to VERSION and to the cluster's kubelet settings.
config=/var/lib/kubelet/config.yaml
# Until it is removed, kubelet has still to be restarted, also after an interruption.
pending=/var/lib/zerolab/kubelet-pending

is_ready() {
  local status
  status=$(kubectl --kubeconfig /etc/kubernetes/kubelet.conf --request-timeout 20s get node "$NODE" \
    -o 'jsonpath={.status.nodeInfo.kubeletVersion} {.status.conditions[?(@.type=="Ready")].status}')
  [[ $status == "v$VERSION True" ]]
}

apply() {
  install_kubernetes kubeadm kubectl
  if [[ $(version_of kubelet) != "$VERSION" ]] || grep -qsx upgrade $pending; then
    require_drain
    write $pending <<<upgrade
    # init-cluster.sh has upgraded the control plane already.
    run_kubeadm upgrade node --skip-phases control-plane,addon
    install_kubernetes kubelet
    systemctl daemon-reload
    systemctl restart kubelet
    within 300 is_ready || fail "it is not Ready with kubelet $VERSION" "see \`journalctl -u kubelet\` there"
  elif [[ -e $pending ]] || ! has_kubelet_settings <$config; then
    write $pending <<<settings
    within 240 kubeadm upgrade node phase kubelet-config >&2 ||
      fail "it cannot fetch kubelet's settings from the API server" "see the output below"
    systemctl restart kubelet # pods go on running
  fi
  rm -f $pending
  systemctl enable --quiet kubelet
}

check() {
  local program line
  for program in kubelet kubeadm; do
    expect "$program version" "$VERSION" "$(version_of $program)"
  done
  while read -r line; do expect_line $config "$line" "${line%:*}"; done <<<"$KUBELET_SETTINGS"
  expect_enabled kubelet
}

remove() {
  :
}

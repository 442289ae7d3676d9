# shellcheck shell=bash
# The control plane, and its upgrades. kubeadm makes and keeps the cluster's CA.
taint=node-role.kubernetes.io/control-plane
snapshots=/var/lib/zerolab/etcd-snapshots
# Holds the version to which an upgrade was begun, from its snapshot until its end.
pending=/var/lib/zerolab/upgrade-pending

is_tainted() {
  [[ $(as_admin get node "$NODE" --ignore-not-found -o 'jsonpath={.spec.taints}') == *"$taint"* ]]
}

control_plane_version() {
  sed -n 's/^ *image: .*kube-apiserver:v//p' /etc/kubernetes/manifests/kube-apiserver.yaml 2>/dev/null || true
}

# etcdctl is only in etcd's image, whose one writable folder is the data's.
snapshot_etcd() {
  local pki=/etc/kubernetes/pki/etcd draft=/var/lib/etcd/zerolab-snapshot.db
  within 120 as_admin -n kube-system exec "etcd-$NODE" --request-timeout 5m -- \
    etcdctl --cacert $pki/ca.crt --cert $pki/healthcheck-client.crt --key $pki/healthcheck-client.key \
    snapshot save $draft >&2 ||
    fail "etcd's snapshot failed, so the cluster was not upgraded" "see the output below"
  install -d -m 700 $snapshots
  mv $draft "$snapshots/before-$VERSION.db"
  sync
}

upgrade() {
  local running
  running=$(control_plane_version)
  [[ $running != "$VERSION" || -e $pending ]] || return 0
  dpkg --compare-versions "$running" le "$VERSION" ||
    fail "its API server has $running, as after an upgrade that did not end, and cannot go back to $VERSION" "set kubernetes: $running"
  install_kubernetes kubeadm
  if ! grep -qsxF "$VERSION" $pending; then
    snapshot_etcd
    write $pending <<<"$VERSION"
  fi
  # After a reboot, kubeadm's health checks would come too early.
  as_admin wait "node/$NODE" --for condition=Ready --timeout 240s >&2 || true
  run_kubeadm upgrade apply "v$VERSION" --yes ||
    fail "kubeadm could not upgrade the control plane to $VERSION" \
      "mend the cause, and run \`pulumi up\` again. etcd's earlier state is in $snapshots/before-$VERSION.db"
  rm $pending
}

# Where nodes fetch them from when they join or are upgraded.
publish_kubelet_settings() {
  as_admin -n kube-system get configmap kubelet-config -o 'jsonpath={.data.kubelet}' | has_kubelet_settings && return
  kubeadm_config >kubeadm.yaml
  kubeadm init phase upload-config kubelet --config kubeadm.yaml >&2
}

apply() {
  kubeadm_once init --skip-token-print
  systemctl start kubelet
  if ! openssl x509 -noout -checkend 0 -in /etc/kubernetes/pki/apiserver.crt >/dev/null; then
    [[ $(control_plane_version) == "$VERSION" ]] ||
      fail "its certificates have run out" "deploy once without a new \`kubernetes\`, which renews them"
    return # the API server is no use until the next step has renewed them
  fi
  wait_for_api
  publish_kubelet_settings
  upgrade
  if [[ $TRAINING != true ]]; then
    as_admin taint node "$NODE" "$taint:NoSchedule" --overwrite >&2
  elif is_tainted; then
    as_admin taint node "$NODE" "$taint-" >&2
  fi
}

check() {
  local takes_pods=true
  expect_file /var/lib/zerolab/kubeadm "init $NODE"
  expect "control plane version" "$VERSION" "$(control_plane_version)"
  expect_active kubelet
  api_answers || return 0
  ! is_tainted || takes_pods=false
  expect "takes training pods" "$TRAINING" "$takes_pods"
}

remove() {
  leave_cluster
}

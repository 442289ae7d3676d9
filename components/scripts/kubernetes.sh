# shellcheck shell=bash
# Kubernetes' programs on a machine, for the steps that have VERSION and KEY_URL.
kubeadm_record=/var/lib/zerolab/kubeadm

as_admin() {
  kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 20s "$@"
}

# For `check`.
api_answers() {
  as_admin get --raw /readyz --request-timeout 8s >/dev/null 2>&1 && return
  finding unsure "the API server" "" "does not answer"
  return 1
}

wait_for_api() {
  within 240 as_admin get --raw /readyz >/dev/null 2>&1 ||
    fail "the API server does not answer" "see \`journalctl -u kubelet\` on the control plane"
}

# version_of kubeadm|kubelet|kubectl, without its v. Empty if there is no such program.
version_of() {
  case $1 in
    kubeadm) kubeadm version -o short ;;
    kubelet) kubelet --version ;;
    kubectl) kubectl version --client ;;
  esac 2>/dev/null | sed -n '1s/.*v//p' || true
}

# install_kubernetes PROGRAM...: those that do not have VERSION.
install_kubernetes() {
  local program wanted=()
  for program; do
    [[ $(version_of "$program") == "$VERSION" ]] || wanted+=("$program=$VERSION-*")
  done
  if ((${#wanted[@]})); then
    use_repository kubeadm "$VERSION" "$KEY_URL" "https://pkgs.k8s.io/core:/stable:/v${VERSION%.*}/deb"
    install_packages --reinstall "${wanted[@]}"
    hash -r
    for program; do
      [[ $(version_of "$program") == "$VERSION" ]] ||
        fail "$(command -v "$program") is $(version_of "$program"), and hides the package's $VERSION" "remove it"
    done
  fi
  hold_packages "$@" kubernetes-cni
}

# Prints CONFIG. Without a version, kubeadm would ask the internet for the newest.
kubeadm_config() {
  printf '%s\n' "${CONFIG//@VERSION@/v$(version_of kubeadm)}"
}

# kubeadm, for the commands that have preflight checks.
run_kubeadm() {
  local ignored=()
  # From 1.35 on, that check refuses cgroup v1 even though our kubelet is set to accept it.
  [[ -e /sys/fs/cgroup/cgroup.controllers || $VERSION == 1.34.* ]] || ignored=(--ignore-preflight-errors SystemVerification)
  kubeadm "$@" "${ignored[@]}" >&2
}

is_in_cluster() { [[ -e $kubeadm_record ]]; }

# `kubeadm ROLE ...`, unless that was completed. What an interrupted one left is reset first.
kubeadm_once() {
  if is_in_cluster; then
    [[ $(<"$kubeadm_record") == "$1 $NODE" ]] ||
      fail "the machine is in the cluster already ($(<"$kubeadm_record"))" "to rename it or change its role, remove the node, deploy, and add it again"
    return
  fi
  install_kubernetes kubeadm kubelet kubectl
  systemctl enable --quiet kubelet
  [[ ! -e $kubeadm_record.begun ]] || leave_cluster
  echo "$1 $NODE" >"$kubeadm_record.begun"
  kubeadm_config >kubeadm.yaml
  run_kubeadm "$@" --config kubeadm.yaml
  mv "$kubeadm_record.begun" "$kubeadm_record"
}

leave_cluster() {
  kubeadm reset --force --cri-socket unix:///run/containerd/containerd.sock >&2
  rm -f /etc/cni/net.d/10-flannel.conflist "$kubeadm_record"{,.begun} /var/lib/zerolab/{upgrade,kubelet}-pending
  # They hold this node's pod subnet, which may be another next time.
  for link in cni0 flannel.1; do ip link delete "$link" 2>/dev/null || true; done
}

# has_kubelet_settings: whether standard input has each line of KUBELET_SETTINGS.
has_kubelet_settings() {
  local found line
  found=$(cat)
  while read -r line; do
    grep -qxF -- "$line" <<<"$found" || return 1
  done <<<"$KUBELET_SETTINGS"
}

# shellcheck shell=bash
# Everything that kubeadm needs of a machine. What an image has already is not installed again.
containerd_file=/etc/containerd/config.toml
sysctl_file=/etc/sysctl.d/90-zerolab.conf

install_kubernetes() {
  local source=https://pkgs.k8s.io/core:/stable:/v${VERSION%.*}/deb
  add_repository kubeadm "$VERSION" "$source/Release.key" "$source"
  install_packages {kubeadm,kubelet,kubectl}"=$VERSION-*"
}

hold_packages() {
  local package
  for package in kubeadm kubelet kubectl kubernetes-cni containerd containerd.io runc; do
    [[ -z $(installed_version "$package") ]] || apt-mark hold "$package" >/dev/null
  done
}

containerd_config() {
  # Without CAP_SYS_RESOURCE, as in a container, no pod starts unless this is on.
  local restrict=false bounding
  bounding=$(awk '/^CapBnd/ { print $2 }' /proc/self/status)
  ((0x$bounding >> 24 & 1)) || restrict=true
  cat <<END
# Written by zerolab. Add settings of your own in conf.d.
version = 2
imports = ["/etc/containerd/conf.d/*.toml"]

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$(kubeadm config images list --kubernetes-version "$VERSION" | grep /pause:)"
  restrict_oom_score_adj = $restrict
  cni = { bin_dir = "/opt/cni/bin", conf_dir = "/etc/cni/net.d" }

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = { SystemdCgroup = true }
END
  # Here, since before containerd 2.1 the toolkit's own file would replace all of the above.
  # It is not the default, so that only pods that name its RuntimeClass come near a GPU.
  [[ -z $GPU_RUNTIME ]] || cat <<END

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.$GPU_RUNTIME]
  runtime_type = "io.containerd.runc.v2"
  options = { SystemdCgroup = true, BinaryName = "/usr/bin/nvidia-container-runtime" }
END
}

# Proxmox has cloud-init write /etc/hosts from a template at every boot.
hosts_files() {
  echo /etc/hosts
  compgen -G '/etc/cloud/templates/hosts.*.tmpl' || true
}

# forget_api_name FILE. In place, since /etc/hosts may be a mount.
forget_api_name() {
  awk -v name="$API_NAME" '$2 != name' "$1" >hosts
  cat hosts >"$1"
}

apply() {
  if [[ -e /etc/kubernetes/kubelet.conf ]] && ! compgen -G '/var/lib/zerolab/kubeadm*' >/dev/null; then
    fail "the machine belongs to a cluster that zerolab did not make" "use \`kubeconfig:\` for that cluster, or run \`kubeadm reset\` on it"
  fi
  command -v containerd >/dev/null || install_packages containerd
  command -v mount.nfs >/dev/null || install_packages nfs-common
  command -v kubeadm >/dev/null || install_kubernetes
  [[ $(kubeadm version -o short) == "v$VERSION" ]] ||
    fail "it has kubeadm $(kubeadm version -o short), and zerolab needs v$VERSION" "remove the packages kubeadm, kubelet and kubectl"
  hold_packages

  write /etc/modules-load.d/zerolab.conf <<<br_netfilter
  [[ -d /proc/sys/net/bridge ]] || modprobe br_netfilter
  printf '%s = 1\n' net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables | write "$sysctl_file"
  sysctl --quiet --load "$sysctl_file"

  for file in $(hosts_files); do
    grep -qxF "$API_ADDRESS $API_NAME" "$file" && continue
    forget_api_name "$file"
    echo "$API_ADDRESS $API_NAME" >>"$file"
  done

  if [[ -e $containerd_file ]] && ! grep -q 'Written by zerolab' "$containerd_file"; then
    cp --backup=numbered "$containerd_file" "$containerd_file.before-zerolab"
  fi
  containerd_config >config.toml
  if ! cmp -s config.toml "$containerd_file"; then
    write "$containerd_file" <config.toml
    systemctl restart containerd
  fi
  systemctl enable --quiet containerd kubelet
  systemctl start containerd
}

check() {
  containerd_config | cmp -s - "$containerd_file" || differs "$containerd_file was changed"
  systemctl is-active --quiet containerd || differs "containerd is not running"
  grep -qxF "$API_ADDRESS $API_NAME" /etc/hosts || differs "/etc/hosts does not have $API_NAME"
  [[ $(</proc/sys/net/ipv4/ip_forward) == 1 ]] || differs "net.ipv4.ip_forward is off"
}

remove() {
  for file in $(hosts_files); do forget_api_name "$file"; done
  rm -f "$sysctl_file" /etc/modules-load.d/zerolab.conf
}

# shellcheck shell=bash disable=SC2154
# What Kubernetes needs of a machine. What an image has already is not installed again.
containerd_file=/etc/containerd/config.toml
sysctl_file=/etc/sysctl.d/90-zerolab.conf
modules_file=/etc/modules-load.d/zerolab.conf
limits_file=/etc/systemd/system/containerd.service.d/zerolab-limits.conf
link_file=/etc/systemd/network/10-zerolab-flannel.link
sysctls=(
  'net.ipv4.ip_forward = 1'
  'net.bridge.bridge-nf-call-iptables = 1'
  # Unwritten pages of a file on NFS count against a pod's memory, and the pod is not slowed as
  # they grow. So they are bounded for the machine, below the smallest pod's limit.
  'vm.dirty_bytes = 134217728'
  'vm.dirty_background_bytes = 33554432'
)
held=(kubeadm kubelet kubectl kubernetes-cni containerd containerd.io runc)
# Containers inherit it. From containerd 2 on, they would start with 1,024 open files.
limits=$'[Service]\nLimitNOFILE=524288'
# With checksums left to a virtual network card, VXLAN packets can arrive damaged.
link=$'[Match]\nOriginalName=flannel.1\n[Link]\nMACAddressPolicy=none\nTransmitChecksumOffload=false'

# Those that this machine can set. In a container, only the network's are its own.
own_sysctls() {
  local setting name
  for setting in "${sysctls[@]}"; do
    name=${setting% = *}
    [[ $name != net.* && ! -w /proc/sys/${name//.//} ]] || echo "$setting"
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
  sandbox_image = "$PAUSE_IMAGE"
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
  forget_repository kubeadm
  hold_packages "${held[@]}"

  write "$modules_file" <<<br_netfilter
  [[ -d /proc/sys/net/bridge ]] || modprobe br_netfilter
  own_sysctls | write "$sysctl_file"
  sysctl --quiet --load "$sysctl_file"
  write "$link_file" <<<"$link"
  if [[ -e /sys/class/net/flannel.1 ]] && systemctl is-active --quiet systemd-udevd; then
    udevadm control --reload
    udevadm trigger --action add /sys/class/net/flannel.1
  fi

  for file in $(hosts_files); do
    grep -qxF "$API_ADDRESS $API_NAME" "$file" && continue
    forget_api_name "$file"
    echo "$API_ADDRESS $API_NAME" >>"$file"
  done

  if [[ -e $containerd_file ]] && ! grep -q 'Written by zerolab' "$containerd_file"; then
    cp --backup=numbered "$containerd_file" "$containerd_file.before-zerolab"
  fi
  containerd_config >config.toml
  if ! cmp -s config.toml "$containerd_file" || ! cmp -s - "$limits_file" <<<"$limits"; then
    write "$containerd_file" <config.toml
    write "$limits_file" <<<"$limits"
    systemctl daemon-reload
    systemctl restart containerd # pods go on running
  fi
  systemctl enable --quiet containerd
  systemctl start containerd
  note_version containerd "$(containerd_version)"
}

containerd_version() { containerd --version | awk '{ print $3 }'; }

# kubelet mounts /shared anew for each pod.
check_shared_mounts() {
  local folder status error
  while read -r folder; do
    status=0
    error=$(LC_ALL=C timeout --signal KILL 10 stat --file-system "$folder" 2>&1) || status=$?
    if ((status == 137)); then
      finding unsure "the mount of /shared" "" "does not answer"
      return
    elif [[ $error == *Stale* ]]; then
      finding by-hand "mount of /shared" readable "stale file handle" \
        "$kubectl delete pods --all-namespaces --field-selector spec.nodeName=$NODE --selector 'app.kubernetes.io/name in (zerolab-node, zerolab-files)'" ""
      return
    fi
  done < <(awk '$2 ~ /kubernetes.io~nfs\/(zerolab-)?shared$/ { print $2 }' /proc/mounts)
}

check() {
  local file setting
  expect_noted_version containerd "$(containerd_version)"
  expect_held "${held[@]}"
  expect_file "$containerd_file" "$(containerd_config)"
  expect_file "$modules_file" br_netfilter
  expect_file "$limits_file" "$limits"
  expect_file "$link_file" "$link"
  expect_file "$sysctl_file" "$(own_sysctls)"
  while read -r setting; do
    expect "${setting% = *}" "${setting#* = }" "$(sysctl --values --ignore "${setting% = *}")"
  done < <(own_sysctls)
  for file in $(hosts_files); do expect_line "$file" "$API_ADDRESS $API_NAME" "$API_NAME"; done
  expect_active containerd
  expect_enabled containerd
  check_shared_mounts
}

remove() {
  for file in $(hosts_files); do forget_api_name "$file"; done
  rm -f "$sysctl_file" "$modules_file" "$link_file"
}

# shellcheck shell=bash
# Keeps other machines from what is the cluster's own, and pods from what is the machines' own.
#
# The rules are an nftables table beside any others, and only refuse. So they open nothing that
# another firewall has closed, and none of them concerns SSH or the API server from outside a pod.
rules_file=/etc/zerolab/firewall.nft
unit_file=/etc/systemd/system/zerolab-firewall.service
loaded_file=/var/lib/zerolab/firewall-loaded
pods='{ "cni0", "flannel.1" }'
nfs='111, 2049' # with rpcbind
vxlan=8472
etcd='2379, 2380'
# flannel's health, kubelet, and kube-proxy's health.
node_ports='8081, 10250, 10256'

ssh_ports() {
  { echo 22 && sshd -T 2>/dev/null | sed -n 's/^port //p'; } | sort -nu | paste -sd,
}

# A machine that has exports of its own keeps its NFS server open.
closes_nfs() {
  [[ $CLOSE_NFS ]] && ! grep -qsE '^\s*["/]' --exclude zerolab.exports /etc/exports /etc/exports.d/*.exports
}

rules() {
  local ssh tcp=() udp=()
  ssh=$(ssh_ports) || true
  [[ $ROLE == storage ]] || { tcp+=("$node_ports") && udp+=("$vxlan"); }
  [[ $ROLE != control-plane ]] || tcp+=("$etcd")
  ! closes_nfs || { tcp+=("$nfs") && udp+=("$nfs"); }
  local IFS=,
  cat <<END
# Written by zerolab.
table inet zerolab
delete table inet zerolab
table inet zerolab {
  chain input {
    type filter hook input priority filter - 10
    iifname $pods tcp dport { $ssh, $etcd, $nfs } reject with tcp reset
    iifname $pods udp dport { $nfs, $vxlan } drop
    iifname { "lo", "cni0", "flannel.1" } return
    ip saddr { $MACHINES } return
    ${tcp[*]:+tcp dport { ${tcp[*]} \} ct direction original reject with tcp reset}
    ${udp[*]:+udp dport { ${udp[*]} \} drop}
  }
END
  [[ $ROLE == storage ]] || cat <<END
  chain forward {
    type filter hook forward priority filter - 10
    ct direction reply return
    iifname != $pods ct original ip daddr { $POD_CIDR, $SERVICE_CIDR } drop
    iifname != $pods return
    oifname $pods return
    # On its way out a pod gets its node's address, which the export and VXLAN would trust.
    tcp dport { $nfs } reject with tcp reset
    udp dport { $nfs, $vxlan } drop
    ip daddr { $MACHINES } tcp dport { $ssh, $etcd } reject with tcp reset
    ${PROXMOX_PORTS:+tcp dport 8006 reject with tcp reset}
    ${PROXMOX_HOSTS:+ip daddr { $PROXMOX_HOSTS \} tcp dport { $PROXMOX_PORTS \} reject with tcp reset}
  }
END
  echo "}"
}

unit() {
  cat <<END
[Unit]
Description=zerolab's firewall
DefaultDependencies=no
Wants=network-pre.target
Before=network-pre.target kubelet.service nfs-server.service
# That service empties every table when it starts or reloads.
After=local-fs.target nftables.service
PartOf=nftables.service
ReloadPropagatedFrom=nftables.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/sbin/nft --file $rules_file
ExecReload=/usr/sbin/nft --file $rules_file

[Install]
WantedBy=multi-user.target nftables.service
END
}

loaded() { nft --stateless list table inet zerolab 2>/dev/null || true; }

apply() {
  command -v nft >/dev/null || install_packages nftables
  rules >rules.nft
  nft --file rules.nft
  write $rules_file <rules.nft
  loaded | write $loaded_file
  unit | write $unit_file
  systemctl daemon-reload
  systemctl enable --quiet --now zerolab-firewall
}

check() {
  expect_file $rules_file "$(rules)"
  expect_file $unit_file "$(unit)"
  expect_enabled zerolab-firewall
  if [[ -z $(loaded) ]]; then
    finding changed firewall loaded ""
  else
    expect firewall "$(cat $loaded_file 2>/dev/null)" "$(loaded)"
  fi
}

remove() {
  systemctl disable --quiet --now zerolab-firewall || true
  [[ -z $(loaded) ]] || nft delete table inet zerolab
  rm -f $rules_file $unit_file $loaded_file
}

#!/bin/bash
# Boots one stand-in machine. Runs as process 1 of new namespaces, and becomes its systemd.
#
#   boot.sh CGROUP...
#
# This keeps accidents away from the host. It is no security boundary: a privileged pod can mount
# a fresh /proc and /sys.
set -euo pipefail
: "${NAME:?} ${ADDRESS:?} ${GATEWAY:?} ${DISK:?} ${EXPORTS:?}"
: "${ROOT:?} ${ADDITIONS:?} ${ENVIRONMENT:?} ${ENVIRONMENT_PATH:?}"

if (($#)); then
  for group in "$@"; do echo 0 >"$group/cgroup.procs"; done
  exec unshare --cgroup bash "$0"
fi

number=${ADDRESS##*.}
ip -n lan link delete "port$number" 2>/dev/null || true # of the boot before
ip link add eth0 address "$(printf '02:00:00:00:01:%02x' "$number")" type veth peer name "port$number" netns lan
ip -n lan link set "port$number" master lan up
ip link set lo up
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 up
ip route add default via "$GATEWAY"

bind() { mkdir -p "$1" "$2" && mount --bind "$1" "$2"; }
read_only() { mount -o remount,bind,ro "$1"; }

# Overlay's options cannot hold every path, so its layers get plain names first.
mount -t tmpfs -o mode=755 tmpfs /run
bind "$ROOT" /run/template
bind "$ADDITIONS/files" /run/additions
bind "$DISK" /run/disk
layers=/run/additions:/run/template
if [[ ${KUBERNETES-} ]]; then
  bind "$KUBERNETES" /run/kubernetes
  layers=/run/kubernetes:$layers
fi
mkdir -p /run/disk/{upper,work} /run/root
mount -t overlay overlay -o "lowerdir=$layers,upperdir=/run/disk/upper,workdir=/run/disk/work" /run/root
cd /run/root

# containerd's own overlays cannot stand on an overlay.
for name in containerd kubelet etcd; do bind "$DISK/$name" "var/lib/$name"; done
bind "$ENVIRONMENT" ".$ENVIRONMENT_PATH"
read_only ".$ENVIRONMENT_PATH"
# The stand-in for NFS: each machine's /srv can be found by the others.
bind "$EXPORTS/$ADDRESS" srv
bind "$EXPORTS" var/lib/nfs-stand-in

echo "$NAME" >etc/hostname
grep -qw -- "$NAME" etc/hosts || printf '127.0.0.1 localhost\n%s %s\n' "$ADDRESS" "$NAME" >etc/hosts
install -D -m 644 "$DISK/authorized_keys" etc/ssh/authorized_keys
# kubeadm's preflight reads the kernel's configuration.
config=/boot/config-$(uname -r)
[[ ! -e $config ]] || install -D -m 644 "$config" ".$config"

mount -t sysfs sysfs sys
read_only sys
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
  mount -t cgroup2 cgroup2 sys/fs/cgroup
  arguments=()
else
  mount -t tmpfs -o mode=755 tmpfs sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    name=${controllers#name=}
    folder=sys/fs/cgroup/${name:-unified}
    [[ -d /$folder ]] || continue
    mkdir "$folder"
    case $controllers in
      "") mount -t cgroup2 cgroup2 "$folder" ;;
      name=*) mount -t cgroup -o "none,$controllers" cgroup "$folder" ;;
      *) mount -t cgroup -o "$controllers" cgroup "$folder" ;;
    esac
  done </proc/self/cgroup
  arguments=(SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1 systemd.unified_cgroup_hierarchy=0)
fi

# Only net.* belongs to the machine. The settings that kubelet insists on become plain files.
mount -t proc proc proc
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
read_only proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "proc/sys/${setting%=*}"
done
# With the host's swap in sight, systemd would turn it off at shutdown.
for file in swaps sysrq-trigger; do [[ ! -e proc/$file ]] || mount --bind /dev/null "proc/$file"; done

# No disks and no kernel log. kubelet only needs /dev/kmsg to open.
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty} dev/
cp -a /dev/null dev/kmsg
# Devices that were attached to this machine.
[[ ! -d $DISK/dev ]] || cp -a "$DISK/dev/." dev/
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts dev/pts
ln -s pts/ptmx dev/ptmx
touch "$DISK/console.log" dev/console
mount --bind "$DISK/console.log" dev/console

mkdir -p .host
pivot_root . .host
hash -r
umount --lazy /.host
mount --make-rshared /
exec env -i container=zerolab /usr/bin/setpriv --bounding-set -sys_module,-sys_time,-sys_rawio,-syslog,-audit_control \
  /usr/lib/systemd/systemd "${arguments[@]}"

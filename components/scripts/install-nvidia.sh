# shellcheck shell=bash
# NVIDIA's driver and container toolkit. DRIVER is a branch or one version; FLAVOUR is -open or empty.
branch=${DRIVER%%.*}
driver_package=$(driver_package)
ours=/var/lib/zerolab/driver
rebooted=/var/lib/zerolab/driver-rebooted
toolkit_file=/etc/nvidia-container-runtime/config.toml
modules_file=/etc/modules-load.d/zerolab-nvidia.conf
# Otherwise any pod could take every GPU, past the quota, by setting NVIDIA_VISIBLE_DEVICES.
toolkit_settings=(
  accept-nvidia-visible-devices-envvar-when-unprivileged=false
  accept-nvidia-visible-devices-as-volume-mounts=true
)
kernel=$(uname -r)
kernel=${kernel##*-}

is_pinned() { [[ ${1%%-*}. == "$DRIVER".* ]]; }

# A line for each card that works.
loaded() { nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1 | grep -xE '[0-9.]+' || true; }

on_the_bus() {
  local device count=0
  for device in /sys/bus/pci/devices/*; do
    [[ -e $device && $(<"$device/vendor") == 0x10de && $(<"$device/class") == "$1"* ]] && ((++count))
  done
  echo "$count"
}

# The kernel goes with them, since a newer one would have no module.
held_packages() {
  dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' |
    awk -v kernel="^linux-(image-|headers-)?(virtual|$kernel)(-hwe.*)?$" '$1 == "installed" && ($2 ~ /nvidia/ || $2 ~ kernel) { print $2 }'
}

install_driver() {
  update_packages
  local offered series='' packages
  offered=$(offered_version "$driver_package")
  [[ $offered ]] || fail_for_sources "its package sources have no $driver_package" "use Ubuntu 24.04, and a branch that it has in nvidia.driver"
  # Ubuntu keeps only a branch's newest version, and turns a retired branch into a later one.
  is_pinned "$offered" || fail "Ubuntu offers driver ${offered%%-*} in place of $DRIVER" "set nvidia.driver: ${offered%%.*}, or \"${offered%%-*}\""
  [[ ! $(held_packages) =~ linux-image-[a-z]+(-hwe-[0-9.]+) ]] || series=${BASH_REMATCH[1]}
  packages=("$driver_package" "nvidia-utils-$branch-server" "linux-modules-nvidia-$branch-server$FLAVOUR-$kernel$series")
  (($(on_the_bus 0x0680) == 0)) || packages+=("nvidia-fabricmanager-$branch")
  # A running job would lose its libraries.
  ! is_in_cluster || require_drain
  write "$ours" <<<installing
  held_packages | xargs -r apt-mark unhold >/dev/null
  install_packages "${packages[@]}"
  write "$ours" <<<installed
}

load_driver() {
  local version
  version=$(installed_version "$driver_package")
  write "$modules_file" <<<nvidia-uvm
  modprobe nvidia-uvm || true
  if [[ $(loaded) != "${version%%-*}"* && ! -e $rebooted ]]; then
    ! is_in_cluster || require_drain
    write "$rebooted" </dev/null
    reboot_and_run_again
  fi
  rm -f "$rebooted"
  (($(on_the_bus 0x0680) == 0)) || systemctl enable --quiet --now nvidia-fabricmanager
}

install_toolkit() {
  forget_repository nvidia-container-toolkit
  if [[ $(installed_version nvidia-container-toolkit) != "$TOOLKIT"-* ]]; then
    local source=https://nvidia.github.io/libnvidia-container
    use_repository nvidia-container-toolkit "$TOOLKIT" "$source/gpgkey" "$source/stable/deb/amd64"
    install_packages {nvidia-container-toolkit{,-base},libnvidia-container{1,-tools}}"=$TOOLKIT-*"
  fi
  nvidia-ctk config --config-file "$toolkit_file" --in-place "${toolkit_settings[@]/#/--set=}" >&2
}

explain_missing_cards() {
  local present log advice="see 'A GPU is missing' in docs/administrator/troubleshooting.md"
  present=$(on_the_bus 0x03)
  log=$(dmesg 2>/dev/null | grep NVRM | tail -n 5) || true
  if [[ $log == *"I/O region"* ]]; then
    advice="the firmware's window is too small for the card's memory: $advice"
  elif ((present < GPUS)); then
    advice="the machine was given too few: check nodes.$NODE.gpus, and $advice"
  fi
  fail "nvidia-smi finds $1 of the $GPUS GPUs that the lab declares; $present are on its PCI bus" \
    "$(nvidia-smi -L 2>&1 | tail -n 5)" "$log" "$advice"
}

apply() {
  local version found
  if [[ ! -e $ours ]] && command -v nvidia-smi >/dev/null; then
    version=$(loaded | sed -n 1p)
    [[ -z $version ]] || is_pinned "$version" ||
      fail "it has driver $version, which zerolab did not install, and the lab has $DRIVER" "set nvidia.driver: ${version%%.*}, or remove that driver"
  else
    { is_pinned "$(installed_version "$driver_package")" && grep -qsx installed "$ours"; } || install_driver
    held_packages | xargs -r apt-mark hold >/dev/null
    load_driver
  fi
  found=$(loaded | wc -l)
  ((found >= GPUS)) || explain_missing_cards "$found"
  ((found == GPUS)) || fail "nvidia-smi finds $found GPUs, and the lab declares $GPUS" "declare them all in nodes.$NODE.gpus; quota.gpus can keep some out of use"
  install_toolkit
  held_packages | xargs -r apt-mark hold >/dev/null
  note_version driver "$(loaded | sed -n 1p)"
}

check() {
  local cards setting packages
  cards=$(loaded)
  expect GPUs "$GPUS" "$(wc -w <<<"$cards")"
  [[ -z $cards ]] || expect_noted_version driver "${cards%%$'\n'*}"
  if [[ -e $ours ]]; then
    # What the next boot would load.
    setting=$(installed_version "$driver_package")
    is_pinned "$setting" || finding changed "driver package" "$DRIVER" "${setting%%-*}"
    expect_file "$modules_file" nvidia-uvm
    (($(on_the_bus 0x0680) == 0)) || expect_active nvidia-fabricmanager
  fi
  setting=$(installed_version nvidia-container-toolkit)
  expect "container toolkit version" "$TOOLKIT" "${setting%%-*}"
  for setting in "${toolkit_settings[@]}"; do
    expect_line "$toolkit_file" "${setting/=/ = }" "${setting%=*}"
  done
  mapfile -t packages < <(held_packages)
  expect_held "${packages[@]}"
}

remove() {
  rm -f "$modules_file"
}

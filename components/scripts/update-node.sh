# shellcheck shell=bash
# `zerolab node update`: upgrades the machine's packages, and reboots it. Prints what has changed.
# DRIVER and FLAVOUR are those of install-nvidia.sh, or empty.
# Each run has its own UPDATE. The steps that follow hold the packages again.
done_file=/var/lib/zerolab/update-done
before_file=/var/lib/zerolab/update-before
held_file=/var/lib/zerolab/update-held

versions() { dpkg-query --show --showformat '${Package} ${Version}\n' | sort; }

# The kernel and the driver's modules move together, or not at all.
may_move_driver() {
  local offered
  [[ $DRIVER && -e /var/lib/zerolab/driver ]] || return 1
  offered=$(offered_version "$(driver_package)")
  [[ ${offered%%-*}. == "$DRIVER".* ]] && return
  echo "The kernel and the driver stay: Ubuntu offers ${offered%%-*}, and nvidia.driver is $DRIVER"
  return 1
}

hold_again() {
  [[ ! -e $held_file ]] || xargs -r apt-mark hold <$held_file >/dev/null
  rm -f $held_file
}

upgrade() {
  local movable='^(containerd|containerd\.io|runc)$'
  update_packages
  ! may_move_driver || movable+='|^linux-|nvidia.*-[0-9]{3}(-|$)'
  # A source that is missing could hold the very patch that this is run for.
  ! grep -qE '^(E:|W: Failed to fetch)' apt-update.log ||
    echo "Some package sources could not be read: $(grep -E '^Err:' apt-update.log | awk '{ print $2 }' | sort -u | xargs)"
  hold_again # after a power cut
  { apt-mark showhold | grep -E "$movable" || true; } | write $held_file
  trap hold_again EXIT
  xargs -r apt-mark unhold <$held_file >/dev/null
  change_packages dist-upgrade
  hold_again
}

apply() {
  if ! grep -qsxF "$UPDATE" $done_file; then
    versions | write $before_file
    upgrade >notes
    write $done_file.notes <notes
    write $done_file <<<"$UPDATE"
    reboot_and_run_again
  fi
  cat $done_file.notes
  versions | comm -13 $before_file - | sed 's/^/now has /'
}

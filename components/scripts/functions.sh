# shellcheck shell=bash
# What every step may use.

# Stops with a message for the user, which is shown before the log.
fail() {
  printf '%s\n' "== failed" "$@" | sed '/^$/d' >&2
  exit 1
}

# Replaces a file with standard input, all at once.
write() {
  mkdir -p "${1%/*}"
  cat >"$1.new"
  mv "$1.new" "$1"
}

# within SECONDS COMMAND...: whether the command succeeds in that time.
within() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || return 1
    sleep 1
  done
}

# Ends the step. Pulumi waits for the machine, and runs the step from its start.
reboot_and_run_again() {
  touch /run/zerolab-rebooting
  systemd-run --quiet --on-active 2 --timer-property AccuracySec=1 systemctl reboot
  exit 75
}

# Ends the step, unless no job runs here. Pulumi drains the node, and runs the step from its start.
require_drain() {
  [[ ${DRAINED-} ]] || exit 76
}

#!/bin/bash
# Runs one action of step.sh with the variables of `values`, both in the current, private folder.
#
#   run-step.sh apply|check|remove
#
# A step defines those three functions, each of which can be run again at any point. Standard
# output is its result, and standard error its log.
set -euo pipefail

if [[ $1 == --run ]]; then
  for file in values {functions,findings,packages,kubernetes,step}.sh; do
    # shellcheck disable=SC1090
    source "./$file"
  done
  "$2"
  exit
fi

trap 'rm -rf "$PWD"' EXIT
[[ ! -e /run/zerolab-rebooting ]] || exit 75
if [[ $1 == check ]]; then
  bash run-step.sh --run check
  exit
fi
# shellcheck disable=SC1091
source ./functions.sh
[[ -d /run/systemd/system ]] || fail "the machine does not run systemd" "use Ubuntu 24.04"
# As a unit of its own, a step is not cut off with the connection. The next one waits at the lock.
status=0
systemd-run --quiet --wait --collect --same-dir --setenv HOME=/root \
  --property "StandardOutput=file:$PWD/output" --property "StandardError=file:$PWD/log" \
  flock --close /run/zerolab.lock bash run-step.sh --run "$1" || status=$?
cat output
cat log >&2
exit "$status"

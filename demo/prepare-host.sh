#!/bin/bash
# Installs what the sandbox needs of this computer, or says at once that it cannot run here.
#
#   prepare-host.sh [PROGRAM:PACKAGE]...
set -euo pipefail

here="train without a cluster: \`make demo-here\`, which runs \`zerolab train local demo --here\`"
if [[ $(uname -sm) != "Linux x86_64" ]]; then
  echo "The stand-in machines need Linux on x86-64. You can $here." >&2
  exit 1
elif ((EUID)); then
  echo "The stand-in machines need root. Use sudo, or $here." >&2
  exit 1
fi

missing=()
for pair in debootstrap:debootstrap ip:iproute2 ssh:openssh-client "$@"; do
  command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
# Elsewhere, `zerolab sandbox` names what is missing.
if ((${#missing[@]})) && command -v apt-get >/dev/null; then
  echo "Installing ${missing[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
fi
[[ -d /proc/sys/net/bridge ]] || modprobe --verbose br_netfilter

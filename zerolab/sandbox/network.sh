#!/bin/bash
# Makes the sandbox's network in the current, new namespaces: a bridge that forwards nowhere.
#
#   network.sh GATEWAY
set -euo pipefail

mount -t tmpfs -o mode=755 tmpfs /run
ip netns attach lan "$$"
ip link set lo up
# A new namespace copies the host's setting.
echo 0 >/proc/sys/net/ipv4/ip_forward
ip link add lan address 02:00:00:00:00:01 type bridge
ip address add "$1/24" dev lan
ip link set lan up

#!/bin/bash
# Stands in for the kernel module, and so takes effect only at a boot.
set -euo pipefail
echo @VERSION@ >/run/nvidia-module
mknod -m 666 /dev/nvidiactl c 195 255
for ((card = 0; card < $(</dev/stand-in-gpus); card++)); do
  mknod -m 666 "/dev/nvidia$card" c 195 "$card"
done

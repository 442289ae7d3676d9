#!/bin/bash
# Stands in for nvidia-smi: a line for each card in sight.
shopt -s nullglob
cards=(/dev/nvidia[0-9]*)
if [[ -e /run/nvidia-module && $(</run/nvidia-module) != @VERSION@ ]]; then
  echo "Failed to initialize NVML: Driver/library version mismatch"
  exit 18
elif ((${#cards[@]} == 0)); then
  echo "No devices were found"
  exit 6
fi
for card in "${cards[@]}"; do
  case $1 in
    --query-gpu=driver_version) echo @VERSION@ ;;
    --query-gpu=name,driver_version) echo "Stand-in, @VERSION@" ;;
    *) echo "GPU ${card#/dev/nvidia}: Stand-in" ;;
  esac
done

# shellcheck shell=bash
# First contact: the machine is what the lab file says, and belongs to no other lab.
claim=/var/lib/zerolab/lab

apply() {
  if [[ -e $claim && $(<"$claim") != "$LAB" ]]; then
    fail "the machine belongs to the lab $(<"$claim")" "destroy that lab first, or use another machine"
  fi
  [[ $(ip -4 address) == *" $ADDRESS/"* ]] ||
    fail "none of its interfaces has the address $ADDRESS" "set nodes.$NODE.address to one that the machine itself has"
  local cores memory_mib
  cores=$(nproc)
  memory_mib=$(awk '/^MemTotal/ { print int($2 / 1024) }' /proc/meminfo)
  ((cores >= CORES)) || fail "it has $cores cores, and the plan counts on $CORES" "set nodes.$NODE.cores: $cores"
  # The kernel and the firmware keep a part of what is installed.
  ((memory_mib >= MEMORY_MIB * 93 / 100)) ||
    fail "it has ${memory_mib}Mi of memory, and the plan counts on ${MEMORY_MIB}Mi" "set nodes.$NODE.memory: ${memory_mib}Mi"
  write "$claim" <<<"$LAB" || true
}

check() {
  [[ -e $claim && $(<"$claim") == "$LAB" ]] || differs "$claim does not name this lab"
}

remove() {
  rm -f "$claim"
}

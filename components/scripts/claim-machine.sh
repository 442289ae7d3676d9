# shellcheck shell=bash
# First contact: the machine is what the lab file says, and belongs to no other lab.
claim=/var/lib/zerolab/lab

apply() {
  if [[ -e $claim && $(<"$claim") != "$LAB" ]]; then
    fail "the machine belongs to the lab $(<"$claim")" "destroy that lab first, or use another machine"
  fi
  [[ $(ip -4 address) == *" $ADDRESS/"* ]] ||
    fail "none of its interfaces has the address $ADDRESS" "set nodes.$NODE.address to one that the machine itself has"
  local found_cores found_mib
  found_cores=$(nproc)
  found_mib=$(awk '/^MemTotal/ { print int($2 / 1024) }' /proc/meminfo)
  ((found_cores >= CORES)) || fail "it has $found_cores cores, and the plan counts on $CORES" "set nodes.$NODE.cores: $found_cores"
  # The kernel and the firmware keep a part of what is installed.
  ((found_mib >= MEMORY_MIB * 93 / 100)) ||
    fail "it has ${found_mib}Mi of memory, and the plan counts on ${MEMORY_MIB}Mi" "set nodes.$NODE.memory: ${found_mib}Mi"
  write "$claim" <<<"$LAB"
}

check() {
  [[ -e $claim && $(<"$claim") == "$LAB" ]] || differs "$claim does not name this lab"
}

remove() {
  rm -f "$claim"
}

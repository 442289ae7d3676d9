# shellcheck shell=bash disable=SC2154
# Pulumi writes the passphrase's salt into the stack file, which git tracks. The demo's state has
# the salt too, so it is taken out again, unless the file holds a secret that needs it.
pulumi() {
  local exit_code=0
  command pulumi "$@" || exit_code=$?
  grep -q 'secure:' "$zerolab_demo_stack" || sed -i '/^encryptionsalt:/d' "$zerolab_demo_stack"
  return $exit_code
}

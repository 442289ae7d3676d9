# shellcheck shell=bash
# A kubeconfig's credential command, run on the user's computer: open-tunnel JUMP_HOST PORT TARGET
# The tunnel is shared, and closes after ten idle minutes.
set -euo pipefail
folder=${XDG_RUNTIME_DIR:-$HOME/.ssh}
[[ -d $folder ]] || mkdir -m 700 "$folder"
tunnel() { ssh -o BatchMode=yes -o "ControlPath=\"$folder/zerolab-$port\"" "$@" -- "ssh://$host" </dev/null >&2; }
host=$1 port=$2

# The last check is for when another command opened it in the same moment.
tunnel -O check 2>/dev/null ||
  tunnel -f -N -L "127.0.0.1:$port:$3" -o ControlMaster=auto -o ControlPersist=600 \
    -o ExitOnForwardFailure=yes -o ConnectTimeout=10 -o ServerAliveInterval=15 ||
  tunnel -O check
printf '%s\n' "$CREDENTIAL"

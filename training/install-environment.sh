#!/bin/bash
# Installs a hash-locked Python environment once, for the `python` on PATH.
#
#   install-environment.sh LOCK FOLDER
#
# A FOLDER that is complete already is left alone. The lock must list uv unless uv is on PATH.
# With a certificate in PRIVATE_CA, SSL_CERT_FILE is first written to hold it and the public ones.
set -euo pipefail
lock=$1 folder=$2

if [[ -n ${PRIVATE_CA:-} ]]; then
  { cat /etc/ssl/certs/ca-certificates.crt && echo "$PRIVATE_CA"; } >"$SSL_CERT_FILE.new"
  chmod 644 "$SSL_CERT_FILE.new"
  mv "$SSL_CERT_FILE.new" "$SSL_CERT_FILE"
fi

if [[ -e $folder/.complete ]]; then
  echo "$folder is installed already"
  exit 0
fi
mkdir -p "$folder"
exec 9<"$folder"
flock 9
[[ ! -e $folder/.complete ]] || exit 0
find "$folder" -mindepth 1 -delete # whatever an interrupted install left

if ! command -v uv >/dev/null; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  awk '/^[^ ]/ { wanted = /^uv==/ } wanted' "$lock" >"$scratch/uv.lock"
  python -m pip install --quiet --no-cache-dir --require-hashes --target "$scratch" --requirement "$scratch/uv.lock"
  PATH=$scratch/bin:$PATH
fi

uv venv --quiet --no-config --allow-existing --relocatable --python "$(command -v python)" "$folder"
# Pods mount the folder read-only, so they could never write the bytecode themselves.
uv pip install --no-config --python "$folder/bin/python" --require-hashes --compile-bytecode --requirement "$lock"
chmod -R a+rX "$folder"
touch "$folder/.complete"
echo "installed $folder"

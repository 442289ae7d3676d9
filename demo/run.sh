#!/bin/bash
# `make demo`: the commands that a user would type, with a Pulumi state of its own in .zerolab.
set -euo pipefail
cd "$(dirname "$0")/.."
say() { printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$1"; }

demo/prepare-host.sh
say "1/5 Setting up. The first time: about 10 minutes, or 20 where Pulumi must be built. Later: seconds."
make --no-print-directory --silent lab-setup

mkdir -p .zerolab/state
[[ -e .zerolab/passphrase ]] || (umask 077 && head -c 24 /dev/urandom | base64 >.zerolab/passphrase)
{
  printf 'export PATH=%q\n' "$PWD/.venv/bin:$PATH"
  zerolab tools env
  printf 'export PULUMI_HOME=%q\n' "$PWD/.zerolab/pulumi"
  printf 'export PULUMI_BACKEND_URL=%q\n' "file://$PWD/.zerolab/state"
  printf 'export PULUMI_CONFIG_PASSPHRASE_FILE=%q\n' "$PWD/.zerolab/passphrase"
  echo 'export PULUMI_FALLBACK_TO_STATE_SECRETS_MANAGER=true PULUMI_STACK=local'
  echo 'unset PULUMI_CONFIG_PASSPHRASE'
  printf 'zerolab_demo_stack=%q\n' "$PWD/stacks/Pulumi.local.yaml"
  cat demo/pulumi-without-salt.sh
} >.zerolab/env
# shellcheck disable=SC1091
source .zerolab/env
export HF_HUB_OFFLINE=1

say "2/5 Booting two stand-in machines (half a minute)"
zerolab sandbox up

say "3/5 pulumi up: Kubernetes, KubeRay, Kueue, the quota and the ZeRO ConfigMaps (about a minute)"
pulumi stack select local 2>/dev/null || pulumi stack init local
pulumi up --yes --skip-preview

say "4/5 zerolab verify (half a minute)"
zerolab verify local --wait 90

say "5/5 zerolab train: distilgpt2 on two ranks in two pods (about 3 minutes)"
zerolab train local demo --json >.zerolab/result.json || { cat .zerolab/result.json && exit 1; }
submission=$(python -c 'import json; print(json.load(open(".zerolab/result.json"))["submission"])')
zerolab logs local "$submission" | grep -o 'rank [0-9]* of .*'
for name in metrics.jsonl model; do
  zerolab get local "runs/demo/$submission/$name" .zerolab/fetched/ --force >/dev/null
done

say "Done. The lab is still up: \`. .zerolab/env\` lets you use it, and \`make demo-clean\` removes it."
python demo/report.py .zerolab/result.json .zerolab/fetched

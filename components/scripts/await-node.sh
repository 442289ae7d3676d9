# shellcheck shell=bash disable=SC2154
# On the control plane: labels NODE if it has GPUs, and waits until it can train.

offered() {
  local count
  count=$(as_admin get node "$NODE" -o 'jsonpath={.status.allocatable.nvidia\.com/gpu}')
  echo "${count:-0}"
}

# pod SELECTOR JSONPATH
pod() {
  as_admin -n "$NAMESPACE" get pods -l "$1" --field-selector "spec.nodeName=$NODE" -o "jsonpath={.items[*]$2}"
}

is_ready() { [[ $(pod "$1" '.status.conditions[?(@.type=="Ready")].status') == True ]]; }

has_its_gpus() { is_ready "$PLUGIN" && (($(offered) == GPUS)); }

is_cordoned() { [[ $(as_admin get node "$NODE" -o 'jsonpath={.spec.unschedulable}') ]]; }

resolves_names() {
  as_admin -n "$NAMESPACE" exec "$(pod "$INSTALLER" .metadata.name)" -- getent hosts kubernetes.default.svc >/dev/null 2>&1
}

last_words() {
  pod "$1" '..waiting.message'
  as_admin -n "$NAMESPACE" logs "$(pod "$1" .metadata.name)" --all-containers --tail 10 2>&1 || true
}

apply() {
  wait_for_api
  if ((GPUS)); then
    as_admin label node "$NODE" "$LABEL=true" --overwrite >&2
    within 600 has_its_gpus ||
      fail "Kubernetes counts $(offered) of its $GPUS GPUs" "$(last_words "$PLUGIN")" "see 'A GPU is missing' in docs/administrator/troubleshooting.md"
  else
    as_admin label node "$NODE" "$LABEL-" >&2
  fi
  within 2700 is_ready "$INSTALLER" ||
    fail "the training environment is not installed yet" "$(last_words "$INSTALLER")" "run \`pulumi up\` again to go on waiting"
  # CoreDNS may have been on a machine that just came back. While all are cordoned, it may have no node.
  is_cordoned || within 600 resolves_names ||
    fail "its pods cannot resolve the cluster's names" "$(as_admin -n kube-system get pods -l k8s-app=kube-dns -o wide 2>&1)" "CoreDNS must be running, and nodes must reach each other on UDP 8472"
}

check() {
  local found name cordoned labelled count ready annotations
  api_answers || return 0
  found=$(as_admin get node "$NODE" --ignore-not-found -o "jsonpath={.metadata.name},{.spec.unschedulable},{.metadata.labels.${LABEL//./\\.}},{.status.allocatable.nvidia\.com/gpu},{.status.conditions[?(@.type=='Ready')].status},{.metadata.annotations}")
  IFS=, read -r name cordoned labelled count ready annotations <<<"$found"
  if [[ -z $name ]]; then
    finding by-hand Node registered "" "systemctl restart kubelet"
    return
  fi
  if [[ $cordoned && $annotations == *"$MAINTENANCE"* ]]; then
    finding warning "Node schedulable" true "in maintenance, until \`zerolab node resume\`"
  elif [[ $cordoned ]]; then
    finding by-hand "Node schedulable" true false "$kubectl uncordon $NODE" ""
  fi
  expect "Node label $LABEL" "$( ((GPUS == 0)) || echo true)" "$labelled"
  # Only warnings, since both are so for a while after each boot.
  [[ $ready == True ]] || finding warning "Node ready" True "$ready"
  ((GPUS == 0 || ${count:-0} == GPUS)) || finding due "GPUs that Kubernetes counts" "$GPUS" "${count:-0}"
}

remove() {
  as_admin label node "$NODE" "$LABEL-" >&2 || true
}

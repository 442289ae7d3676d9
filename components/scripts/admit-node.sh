# shellcheck shell=bash
# The control plane's side of a worker's joining and leaving.

forget_node() {
  as_admin delete node "$NODE" --ignore-not-found >&2
  # Left to Kubernetes, they would count as Ready for a while on a new machine of that name.
  as_admin delete pods --all-namespaces --field-selector "spec.nodeName=$NODE" --force --wait=false >&2
}

# Prints a kubeconfig with the cluster's CA and a new, short-lived token.
apply() {
  wait_for_api
  local server token known
  known=$(as_admin get node "$NODE" --ignore-not-found -o 'jsonpath={.status.nodeInfo.machineID}')
  # A machine that was made anew takes the place of its old self.
  [[ -z $known || $known == "$MACHINE_ID" ]] || forget_node
  server=$(as_admin config view -o 'jsonpath={.clusters[0].cluster.server}')
  token=$(kubeadm token create --ttl 30m --description "for $NODE")
  cat <<END
apiVersion: v1
kind: Config
current-context: join
contexts: [{name: join, context: {cluster: lab, user: join}}]
users: [{name: join, user: {token: "$token"}}]
clusters:
  - name: lab
    cluster:
      server: "$server"
      certificate-authority-data: "$(base64 -w0 /etc/kubernetes/pki/ca.crt)"
END
}

remove() {
  local ready
  ready=$(as_admin get node "$NODE" --ignore-not-found -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}')
  # A dead machine's pods never report their end. They go with the Node.
  if [[ $ready == True ]]; then
    as_admin drain "$NODE" --ignore-daemonsets --delete-emptydir-data --force --timeout 90s >&2 || true
  fi
  forget_node
}

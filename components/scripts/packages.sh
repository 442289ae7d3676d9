# shellcheck shell=bash
# Installing with apt. A package source that is broken fails only the install that needs it.

installed_version() {
  dpkg-query --show --showformat '${db:Status-Status} ${Version}' "$1" 2>/dev/null | sed -n 's/^installed //p' || true
}

offered_version() {
  LC_ALL=C apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9]\)/\1/p'
}

# Fails only if another apt holds the lock, for which `update` does not wait.
try_update() {
  LC_ALL=C apt-get update >apt-update.log 2>&1 || ! grep -q 'Could not get lock' apt-update.log
}

update_packages() {
  command -v apt-get >/dev/null || fail "it has no apt-get" "use Ubuntu 24.04"
  # A new machine's own daily update may hold the lock.
  within 120 try_update || true
  cat apt-update.log >&2
}

# fail_for_sources MESSAGE ADVICE: names the sources that could not be read, if there are any.
fail_for_sources() {
  local broken
  broken=$(grep -E '^(E:|W: (Failed to fetch|GPG error|OpenPGP|An error occurred))' apt-update.log | sort -u | head -n 8) || true
  [[ $broken ]] || fail "$1" "$2"
  fail "$1. These package sources could not be read:" "$broken" \
    "mend or remove them in /etc/apt; if none is reached, check network.gateway, network.dns and network.proxy"
}

# change_packages VERB ARGUMENT...: apt-get, with no questions.
change_packages() {
  # needrestart would otherwise restart services, and this step's own among them.
  export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
  within 600 dpkg --force-confold --configure --pending >&2 # what a power cut left
  apt-get -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold --yes --no-install-recommends "$@" >&2 ||
    fail_for_sources "apt-get could not $*" "see its output below"
}

install_packages() {
  update_packages
  change_packages install --allow-change-held-packages --allow-downgrades "$@"
}

# hold_packages PACKAGE...: those of them that are installed.
hold_packages() {
  local package
  for package; do
    [[ -z $(installed_version "$package") ]] || apt-mark hold "$package" >/dev/null
  done
}

offers() { [[ $(apt-cache madison "$1") == *" $2-"* ]]; }

# use_repository PACKAGE VERSION KEY_URL URL, unless a mirror of the machine's has that already.
# Only this step reads it, so its key, when that runs out, breaks no later `apt-get update`.
use_repository() {
  local key=/etc/apt/keyrings/$1.asc proxy=/etc/zerolab/proxy.curlrc
  forget_repository "$1"
  update_packages
  ! offers "$1" "$2" || return 0
  command -v curl >/dev/null || install_packages ca-certificates curl
  [[ -e $proxy ]] || proxy=/dev/null
  curl --config "$proxy" --fail --silent --show-error --location --retry 3 --output fetched "$3" ||
    fail "it cannot download $3" "check network.gateway, network.dns and network.proxy"
  write "$key" <fetched
  mkdir -p sources
  cp -rL /etc/apt/sources.list.d/. sources
  echo "deb [signed-by=$key] $4/ /" >"sources/zerolab-$1.list"
  echo "Dir::Etc::SourceParts \"$PWD/sources\";" >apt.conf
  export APT_CONFIG=$PWD/apt.conf
  update_packages
  offers "$1" "$2" || fail_for_sources "$4 has no $1 $2" "use a version that it has"
}

# Release 0.1.0 put the repository among the machine's own sources.
forget_repository() {
  local list=/etc/apt/sources.list.d/$1.list
  ! grep -qsF "[signed-by=/etc/apt/keyrings/$1.asc]" "$list" || rm "$list"
}

# NVIDIA's, for the steps that have DRIVER and FLAVOUR.
driver_package() { echo "nvidia-headless-no-dkms-${DRIVER%%.*}-server$FLAVOUR"; }

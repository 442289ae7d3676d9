# shellcheck shell=bash
# Who can log in, become root or mount a folder. The first `apply` notes that, and no later one
# does, or a deploy would accept what a stranger has added. OWN_KEY is the stack's, on a VM.
noted=/var/lib/zerolab/access
sshd_file=/etc/ssh/sshd_config.d/00-zerolab.conf

# fact FIELD VALUE UNDO
fact() { printf '%s\t%s\t%s\n' "$1" "${2//$'\t'/ }" "$3"; }

rule_files() {
  local file
  for file in /etc/sudoers /etc/sudoers.d/* /etc/exports /etc/exports.d/*.exports; do
    [[ ! -f $file || $file == */zerolab.exports ]] || echo "$file"
  done
}

# key_facts USER FILE
key_facts() {
  local line key
  [[ -f $2 ]] || return 0
  while read -r line || [[ $line ]]; do
    [[ $line != \#* && $line =~ (^|[[:space:]])(AAAA[A-Za-z0-9+/]+) ]] || continue
    key=${BASH_REMATCH[2]}
    [[ $OWN_KEY == *"$key"* ]] && continue
    line=$(ssh-keygen -lf - <<<"$line" 2>/dev/null) || continue
    fact "SSH key of $1" "$line" "sed -i '\\|$key|d' ${2@Q}"
  done <"$2"
}

facts() {
  local user id home group file line undo setting value
  while IFS=: read -r user _ id _ _ home _; do
    key_facts "$user" "$home/.ssh/authorized_keys"
    key_facts "$user" "$home/.ssh/authorized_keys2"
    if grep -qs "^$user:\(\\$\|:\)" /etc/shadow; then
      fact "password of $user" set "passwd --lock ${user@Q}"
    fi
    for group in $(id --name --groups "$user" 2>/dev/null); do
      [[ $user == "$group" || ! $group =~ ^(root|sudo|admin|wheel|docker|lxd|disk)$ ]] && continue
      ((id < 1000)) || fact "group $group" "$user" "gpasswd --delete ${user@Q} $group"
    done
    ((id && id < 1000 || id == 65534)) || fact account "$user" "userdel --force ${user@Q}"
  done </etc/passwd

  while read -r file; do
    undo="rm ${file@Q}"
    [[ ! -e $noted$file ]] || undo="cp -p ${noted@Q}${file@Q} ${file@Q}"
    [[ $file != /etc/exports* ]] || undo+=" && exportfs -ra"
    # shellcheck disable=SC2094
    while read -r line || [[ $line ]]; do
      [[ ! $line || $line =~ ^#($|[^i0-9]) ]] || fact "$file" "$line" "$undo"
    done <"$file"
  done < <(rule_files)

  while read -r setting value; do
    [[ $setting =~ ^(permitrootlogin|passwordauthentication|authorizedkeys(file|command)|trustedusercakeys)$ ]] || continue
    line="$setting $(awk -F '\t' -v field="sshd $setting" '$1 == field { print $2 }' "$noted/facts" 2>/dev/null || true)"
    # sshd takes the first value that it reads.
    fact "sshd $setting" "$value" "{ echo ${line@Q}; cat $sshd_file; } >$sshd_file.new 2>/dev/null; mv $sshd_file.new $sshd_file && systemctl try-reload-or-restart ssh"
  done < <(sshd -T 2>/dev/null)

  for file in /etc/kubernetes/manifests/*; do
    [[ -f $file && ! $file =~ /(etcd|kube-(apiserver|controller-manager|scheduler))\.yaml$ ]] || continue
    fact "static pod" "$file" "mv ${file@Q} /root/"
  done
}

apply() {
  [[ ! -e $noted/facts ]] || return 0
  install -d -m 700 "$noted"
  rule_files | xargs -r -d '\n' cp -p --parents -t "$noted"
  facts | cut -f 1,2 | write "$noted/facts"
}

check() {
  [[ -e $noted/facts ]] || { finding changed "the note of who has access" present "" && return; }
  local now field value undo own="SSH key of ${SUDO_USER:-root}" kind
  now=$(facts)
  while IFS=$'\t' read -r field value undo; do
    ! grep -qxF -- "$field"$'\t'"$value" "$noted/facts" || continue
    kind=by-hand
    # If none of its old keys is left, this check has come in by a new one.
    if [[ $field == "$own" && ! $OWN_KEY ]] && ! cut -f 1,2 <<<"$now" | grep -F "$own"$'\t' | grep -xFf "$noted/facts" >/dev/null; then
      kind=warning undo=
    fi
    finding "$kind" "$field" "" "$value" "$undo"
  done <<<"$now"
}

remove() {
  rm -rf "$noted"
}

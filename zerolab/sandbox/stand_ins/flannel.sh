#!/bin/bash
# Stands in for flannel's CNI plugin: hands the subnet that flanneld leased to the bridge plugin.
set -euo pipefail
if [[ $CNI_COMMAND == VERSION ]]; then exec "${0%/*}/bridge"; fi
# shellcheck disable=SC1091
source /run/flannel/subnet.env
exec "${0%/*}/bridge" <<END
{"cniVersion": "1.0.0", "name": "pods", "type": "bridge", "mtu": $FLANNEL_MTU,
 "isDefaultGateway": true, "hairpinMode": true,
 "ipam": {"type": "host-local", "subnet": "${FLANNEL_SUBNET%.*}.0/${FLANNEL_SUBNET#*/}"}}
END

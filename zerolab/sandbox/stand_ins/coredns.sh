#!/bin/bash
# CoreDNS 1.8 does not know the `disable` lines of kubeadm's Corefile. Forwarding goes too, so that
# a name outside the cluster fails at once.
sed -e '/^ *disable /d' -e '/^ *forward .*{$/,/}$/d' "$2" >/dev/shm/Corefile
exec /usr/local/bin/coredns -conf /dev/shm/Corefile

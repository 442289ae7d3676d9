#!/bin/bash
# CoreDNS 1.8 does not know the lines with which kubeadm's Corefile keeps the cluster's names out of
# the cache, so the cache goes. Forwarding goes too, so that a name outside the cluster fails at once.
sed -E '/^ *(cache|forward) .*\{$/,/\}$/d' "$2" >/dev/shm/Corefile
exec /usr/local/bin/coredns -conf /dev/shm/Corefile

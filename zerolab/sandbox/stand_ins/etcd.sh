#!/bin/bash
# Debian has etcd 3.5, and kubeadm writes two flags in the spelling of 3.6.
set -- "${@/#--feature-gates=InitialCorruptCheck=/--experimental-initial-corrupt-check=}"
exec /usr/bin/etcd "${@/#--watch-progress-notify-interval/--experimental-watch-progress-notify-interval}"

#!/bin/bash
# Before an upgrade, kubeadm runs `pause -v` as a Job, and waits for it to end.
(($#)) || exec sleep infinity

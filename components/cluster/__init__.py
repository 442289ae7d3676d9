"""Kubernetes itself: kubeadm, pod networking and the provider for manifests."""

"""What is installed into the cluster: GPUs, KubeRay, the queue and the runtime."""

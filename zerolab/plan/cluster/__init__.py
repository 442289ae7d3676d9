"""What a lab has: machines, network, storage, quota, queue and runtime."""

from gpu_kit import gpu_kit

gpu_kit()

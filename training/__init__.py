"""What runs in Ray pods. Pods get this folder alone, so it imports nothing else of zerolab."""

"""The training loop, with its steps, batches, optimizers and checkpoints."""

"""What a run's keys mean: its batch, ZeRO config, adapters, data and pods."""

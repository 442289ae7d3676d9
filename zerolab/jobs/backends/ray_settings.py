"""How Ray is set up for every job, in pods and on this computer."""

# Ray asks cloud metadata addresses where it runs, unless this file is in the home folder.
NO_METADATA_FILE = "ray_bootstrap_config.yaml"
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_SKIP_METRICS": "1",  # each job has its own token, which Prometheus cannot know
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # or every line of a rank is logged twice
    # An actor that takes seconds to start, and waits for a cloud to take its machines back.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Large CPU tensors get huge pages. Without, page faults take most of a step on a CPU.
    "THP_MEM_ALLOC_ENABLE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

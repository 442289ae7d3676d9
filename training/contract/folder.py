"""The names of what a submission's folder holds."""

# What a submission's folder holds.
CONTRACT_FOLDER = "contract"
LOG_FILE = "train.log"
METRICS_FILE = "metrics.jsonl"
EVALUATION_FILE = "evaluation.jsonl"
TENSORBOARD_FOLDER = "tensorboard"
MEMORY_FILE = "memory.json"
INPUTS_FILE = "inputs.json"
DATA_FILE = "data.json"
TOKENS_FOLDER = "tokens"
STARTS_FILE = "starts.txt"
FALLBACKS_FILE = "fallbacks.txt"
RESULT_FILE = "result.json"
PAUSE_FILE = "pause"
PAUSED_FILE = "paused"
CHECKPOINT_FOLDER = "checkpoints"
REFERENCE_FOLDER = "reference"
TRACKERS_FOLDER = "trackers"
MODEL_FOLDER = "model"
ADAPTER_FOLDER = "adapter"
# And that of a script's submission.
PACKAGES_FOLDER = "packages"
OUTPUT_FOLDER = "output"
# And that of an evaluation.
SCORES_FILE = "scores.json"
# And that of a server, while it answers.
READY_FILE = "ready"

"""Reads a config.json on standard input, and writes its shape, or why it cannot be trained."""

import json
import os
import sys
import warnings
from dataclasses import asdict

# Libraries print as they are imported, so the result gets standard output to itself first.
with os.fdopen(os.dup(1), "w") as result:
    os.dup2(2, 1)
    import torch
    import transformers

    from zerolab.models.tracing.profiler import profile

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    json.dump(asdict(profile(json.load(sys.stdin))), result)

"""Reads a config.json on standard input, and writes its shape, or why it cannot be trained."""

import contextlib
import json
import sys
import warnings
from dataclasses import asdict

import torch
import transformers

from zerolab.models.tracing.profiler import profile

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)
with contextlib.redirect_stdout(sys.stderr):
    found = profile(json.load(sys.stdin))
json.dump(asdict(found), sys.stdout)

"""Profiles in the tests' own process, which spares each model the imports."""

import functools
import json
from unittest import mock

from zerolab.models import tracer


@functools.cache
def _profile(text):
    from zerolab.models.tracing.profiler import profile

    return profile(json.loads(text))


def profile_of(config):
    return _profile(json.dumps(config))


def tracing_here():
    return mock.patch.object(tracer, "trace", lambda _name, config, _set_up: profile_of(config))


def built_shape(config):
    """Without its profile."""
    import torch
    import transformers

    from zerolab.models.tracing import hollow_model, parameters

    model = hollow_model.on_meta(transformers.AutoConfig.for_model(**config), torch.bfloat16)
    return parameters.shape_of(config["model_type"], model)

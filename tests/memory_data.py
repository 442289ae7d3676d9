"""Models' configs, and where the published ones lie beside the repository, if they do."""

import csv

import pytest
from labs import ROOT

DATA = ROOT.parent / "shared/data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"there is no {DATA}")


def rows_of(file, delimiter=","):
    with file.open() as stream:
        return list(csv.DictReader(stream, delimiter=delimiter))


def decoder(hidden, layers, heads, kv_heads, mlp, vocabulary, family="llama", **more):
    return {
        "model_type": family,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        **more,
    }


LLAMA_7B = decoder(4096, 32, 32, 32, 11008, 32000)
LLAMA_8B = decoder(4096, 32, 32, 8, 14336, 128256)
LLAMA_13B = decoder(5120, 40, 40, 40, 13824, 32000)
LLAMA_70B = decoder(8192, 80, 64, 8, 28672, 32000)

"""Stand-ins in plain PyTorch for the compiled CPU kernels that vLLM's CUDA wheel lacks."""

import itertools

import torch
import torch.nn.functional as F


def slots(starts, positions, table, out, size, *_):
    starts = starts.tolist()
    for row, (a, b) in enumerate(itertools.pairwise(starts)):
        at = positions[a:b]
        out[a:b] = table[row, at // size].long() * size + at % size


def store(key, value, keys, values, slot, *_):
    size, live = keys.shape[2], slot >= 0
    block, at = slot[live] // size, slot[live] % size
    keys[block, :, at] = key[: len(slot)][live]
    values[block, :, at] = value[: len(slot)][live]


def attend(
    query,
    keys,
    values,
    out,
    starts,
    lengths,
    scale,
    causal,
    alibi,
    window,
    table,
    cap,
    _,
    sinks,
    *__,
):
    assert causal and alibi is None and window == -1 and not cap and sinks is None
    starts, size = starts.tolist(), keys.shape[2]
    for row, (a, b, n) in enumerate(zip(starts, starts[1:], lengths.tolist(), strict=False)):
        blocks = table[row, : -(-n // size)].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :n] for c in (keys, values))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        q = query[a:b].transpose(0, 1)
        out[a:b] = F.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(F.silu(gate) * up)


def gumbel(logits, seeds):
    noise = [
        torch.empty_like(row).exponential_(generator=torch.Generator().manual_seed(s))
        for row, s in zip(logits, seeds.tolist(), strict=False)
    ]
    return (logits - torch.stack(noise).log()).argmax(-1)


def register():
    for name, op in {
        "init_cpu_memory_env": lambda *_: None,
        "get_scheduler_metadata": lambda *_: None,
        "compute_slot_mapping_kernel_impl": slots,
        "cpu_attn_reshape_and_cache": store,
        "cpu_attention_with_kv_cache": attend,
        "silu_and_mul": silu_and_mul,
        "greedy_argmax": lambda logits: logits.argmax(-1),  # 0.33
        "fused_gumbel_argmax": gumbel,  # 0.33
    }.items():
        setattr(torch.ops._C, name, op)

"""What the forward pass keeps for the backward pass, tensor by tensor in transformers' layers."""

from dataclasses import dataclass

from zerolab.models.shapes import Shape
from zerolab.plan.memory.setting import Setting
from zerolab.plan.memory.states import FP32_BYTES
from zerolab.plan.memory.traced import TokenBytes, token_bytes

# training/kernels/losses.py has the same two figures.
_SLICE_LOGITS = {"gpu": 2**26, "cpu": 2**24}


@dataclass(frozen=True)
class Activations:
    kept_bytes: int
    """By all layers, when the forward pass ends. The backward pass frees them layer by layer."""
    working_bytes: int
    """More, while one layer goes backward: its gradients, and itself again if checkpointed."""
    logits_bytes: int
    """More, as the loss goes backward."""


def activations(shape: Shape, setting: Setting) -> Activations:
    each = token_bytes(shape.profile, setting) if shape.profile else _counted(shape, setting)
    layers = sum(count for count, _, _ in each.kinds)
    recomputed = (
        setting.checkpointing * (setting.checkpointed_layers or shape.layers) / shape.layers
    )
    adapters = _adapter_bytes(shape, setting) / layers
    whole = sum(count * (kept + adapters) for count, kept, _ in each.kinds)
    kept = each.outside + recomputed * layers * each.layer_input + (1 - recomputed) * whole
    working = max(more + (own + adapters) * setting.checkpointing for _, own, more in each.kinds)
    return Activations(
        kept_bytes=int(setting.tokens * kept),
        working_bytes=int(setting.tokens * working),
        logits_bytes=_logits_bytes(shape, setting),
    )


def _counted(shape: Shape, setting: Setting) -> TokenBytes:
    """For the families that need no tracing."""
    width, hidden = setting.width_bytes, shape.hidden_size
    # The gradient of the residual stream, and those of the MLP's two factors. Liger writes the
    # latter over the factors, and needs only that of their product.
    working = width * (hidden + shape.mlp_size * (1 if _is_fused(shape, setting) else 2))
    if _scores_bytes(shape, setting):  # the gradients of the scores, which the MLP's never meet
        working = max(working, FP32_BYTES * shape.heads * setting.sequence_length)
    # Each expert's output has a gradient, before and after it is sorted.
    working = max(working, 2 * width * shape.experts_per_token * hidden)
    kinds = [(shape.layers, float(layer_bytes_per_token(shape, setting)), float(working))]
    return TokenBytes(_norm_bytes(shape, setting), width * hidden, kinds)


def layer_bytes_per_token(shape: Shape, setting: Setting) -> int:
    """Without what adapters keep."""
    norms = (4 if shape.style == "gemma2" else 2) * _norm_bytes(shape, setting)
    if shape.style == "gemma2":
        norms -= 2 * setting.width_bytes * shape.hidden_size  # two feed only the residual stream
    dropout = 2 * _mask_bytes(setting) * shape.hidden_size * shape.dropout
    return norms + _attention_bytes(shape, setting) + _mlp_bytes(shape, setting) + dropout


def _mask_bytes(setting: Setting) -> int:
    """CUDA keeps a byte for each element that dropout saw, and the CPU a whole factor."""
    return 1 if setting.accelerator == "gpu" else setting.width_bytes


def _adapter_bytes(shape: Shape, setting: Setting) -> int:
    """Of all layers, for one token."""
    if not setting.lora_rank:
        return 0
    narrow = shape.layers * len(shape.lora_names) * setting.width_bytes * setting.lora_rank
    # With dropout each adapter has a mask, and an input of its own. Without, they share some.
    copies = _mask_bytes(setting) * shape.lora_inputs
    shared = 4 - 2 * ("qkv_proj" in shape.lora_names) - ("gate_up_proj" in shape.lora_names)
    shared_inputs = min(shape.lora_inputs, shared * shape.layers * shape.hidden_size)
    copies += setting.width_bytes * shared_inputs
    # DoRA scales the layer's output and the adapter's, and so keeps both.
    outputs = 2 * setting.width_bytes * (shape.lora_width - shape.lora_inputs)
    return narrow + copies * setting.lora_dropout + outputs * setting.dora


def _is_fused(shape: Shape, setting: Setting) -> bool:
    return setting.fused_layers and shape.style != "gpt2"


def _norm_bytes(shape: Shape, setting: Setting) -> int:
    """With its output, which the next linear layers keep."""
    width = setting.width_bytes
    if shape.style == "gpt2" or _is_fused(shape, setting):
        return 2 * width * shape.hidden_size  # one kernel, which keeps only its input
    # An RMS norm keeps its input in fp32, and the normed values if its weight is trained.
    normed = 0 if setting.lora_rank else FP32_BYTES if shape.style == "gemma2" else width
    return (FP32_BYTES + normed + width) * shape.hidden_size


def _attention_bytes(shape: Shape, setting: Setting) -> int:
    width, length = setting.width_bytes, setting.sequence_length
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    scores = _scores_bytes(shape, setting)
    is_masked = length >= (shape.sliding_window or length + 1)
    # On a card, only the flash kernel takes grouped keys and values as they are. It takes no mask.
    is_grouped = not (is_masked or scores) and (setting.has_flash or setting.accelerator == "cpu")
    total = width * 2 * (queries + (keys if is_grouped else queries))
    if setting.accelerator == "gpu" and not (setting.own_loop or setting.has_flash or is_masked):
        # transformers alone does not repeat them, and so gets torch's plain kernel.
        total += FP32_BYTES * shape.heads * length * (keys < queries and not scores)
    if scores:
        total += scores * shape.heads * length
        if shape.style == "gpt2":  # torch's plain kernel scales copies of the queries and keys
            total += 2 * FP32_BYTES * queries
    else:
        total += FP32_BYTES * shape.heads + width * length * is_masked
    if setting.own_loop and not scores:
        total += width * queries  # without the varlen kernel, packed rows' outputs are joined
    if shape.style == "qwen3":  # a norm on every query and key
        normed = 0 if setting.lora_rank else width
        total += (queries + keys) * (width if _is_fused(shape, setting) else FP32_BYTES + normed)
    return total


def _scores_bytes(shape: Shape, setting: Setting) -> int:
    """For each pair of tokens and each head, where no fused kernel does the attention."""
    width = setting.width_bytes
    if shape.style == "gemma2":
        # Its cap on the scores needs plain attention: a tanh, a softmax in fp32, and its cast.
        return width + FP32_BYTES + width * (width < FP32_BYTES)
    if shape.dropout and setting.accelerator == "cpu":
        return 3 * FP32_BYTES  # the softmax, dropout's factors, and their product
    return 0


def _mlp_bytes(shape: Shape, setting: Setting) -> int:
    # A gated MLP keeps the gate, its activation, the other factor and the product. GPT-2's GELU is
    # written out in steps, which keep five.
    tensors = 5 if shape.style == "gpt2" else 3 if _is_fused(shape, setting) else 4
    # Each expert that a token visits gets a copy of it, and gives an output, which is weighted.
    routed = 3 * shape.experts_per_token * shape.hidden_size
    if shape.experts_per_token and setting.lora_rank:  # frozen, they keep neither of their inputs
        tensors, routed = tensors - 1, routed * 2 // 3
    return setting.width_bytes * (tensors * shape.mlp_size + routed)


def _logits_bytes(shape: Shape, setting: Setting) -> int:
    width = setting.width_bytes
    # The log-probabilities, their gradient and that of the logits, all in fp32. Gemma 2's cap
    # keeps a tanh as well.
    each = 3 * FP32_BYTES + width * (shape.style == "gemma2")
    if not setting.fused_loss:
        if setting.own_loop and (not shape.profile or shape.profile.sliced_loss):
            return _sliced_loss_bytes(shape, setting)
        return each * setting.tokens * shape.vocabulary
    # A slice has about as many logits as the hidden states have elements. The head's gradient is
    # summed over the slices: the sum, one slice's part, and that part in fp32.
    head = 0 if setting.lora_rank else (2 * width + FP32_BYTES) * shape.embedding_parameters
    return each * max(setting.tokens * shape.hidden_size, shape.vocabulary) + head


def _sliced_loss_bytes(shape: Shape, setting: Setting) -> int:
    """With the plain kernel. Liger's takes no more."""
    width, vocabulary = setting.width_bytes, shape.vocabulary
    logits = min(setting.tokens * vocabulary, max(_SLICE_LOGITS[setting.accelerator], vocabulary))
    # A slice, its copy in fp32, and the slope of a cap such as Gemma 2's.
    each = width + FP32_BYTES * ((width < FP32_BYTES) + (shape.style in ("gemma2", "traced")))
    # The hidden states of the places that are learned, their gradient, and the head's.
    head = 0 if setting.lora_rank else shape.embedding_parameters
    return each * logits + width * (2 * setting.tokens * shape.hidden_size + head)

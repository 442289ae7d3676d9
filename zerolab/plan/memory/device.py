"""What PyTorch holds on the device at each moment of a step that can be the fullest.

The optimizer's temporaries and the activations never exist together, so the peak is the largest of
these moments and not a sum. They follow DeepSpeed's `stage_1_and_2.py` and `stage3.py`.
"""

from dataclasses import dataclass

from zerolab.lab.units import MIB
from zerolab.models.shapes import Shape
from zerolab.plan.memory.activations import Activations
from zerolab.plan.memory.setting import Setting
from zerolab.plan.memory.states import (
    FP32_BYTES,
    Counts,
    ModelStates,
    Terms,
    gathered_parameters,
    scales_bytes,
    share,
    stored,
)

Moments = dict[str, Terms]

LOSS = "the loss"
BACKWARD_START = "the start of the backward pass"
BACKWARD_LAYER = "the backward pass"
FIRST_REDUCTION = "the first reduction of gradients"
LATER_REDUCTION = "a reduction of gradients"
BACKWARD_END = "the end of the backward pass"
STEP = "the optimizer's step"
START_UP = "start-up"

# cuBLAS gets 32 MiB for the forward thread and again for the backward one.
_WORKSPACE_BYTES = 64 * MIB
# DeepSpeed takes a gradient's norm on an fp64 copy. With offload, stage 3 copies it in pieces.
_FP64_BYTES = 8
_NORM_PIECE = 250_000_000


@dataclass(frozen=True)
class Device:
    shape: Shape
    setting: Setting
    counts: Counts
    states: ModelStates
    activations: Activations

    def resident(self) -> Terms:
        """What is there from the second step to the last."""
        setting, states = self.setting, self.states
        on_device = 1.0
        if setting.optimizer_place != "none":
            on_device = 1 - setting.offload_ratio if setting.stage == 3 else 0
        terms = {
            "weights": states.weights_bytes * (setting.parameter_place == "none"),
            "4-bit scales": scales_bytes(self.shape, setting),
            "optimizer": int(on_device * states.optimizer_bytes),
            "workspace": _WORKSPACE_BYTES,
        }
        if setting.stage == 3:
            terms["buckets"] = self._bucket_bytes()
            if setting.hpz_ranks > 1:
                second = share(self.counts.total, setting.hpz_ranks)
                terms["second partition"] = setting.width_bytes * second
            # A part of the optimizer that stays on the card keeps its fp32 gradients there.
            terms["gradients"] = (
                states.gradients_bytes
                if setting.optimizer_place == "none"
                else int(on_device * FP32_BYTES * self.counts.shard)
            )
        elif setting.optimizer_place != "none":
            terms["buckets"] = setting.width_bytes * self.counts.largest_trained  # for staging
        return terms

    def moments(self, last_rank: bool) -> Moments:
        """What comes on top of `resident`. At stages 1 and 2, that differs between ranks."""
        if self.setting.stage == 3:
            return self._stage_3()
        return self._stages_1_and_2(last_rank) if self.setting.stage else self._stage_0()

    def _bucket_bytes(self) -> int:
        size = self.setting.reduce_bucket_size
        if self.setting.accelerator == "cpu":
            size = min(size, self.counts.trained)  # pages that are never written take no RAM
        return self.setting.width_bytes * size

    def _backward(self, reduced: int) -> Terms:
        """Inside a layer, once the gradients of that many parameters have been made."""
        counts, width = self.counts, self.setting.width_bytes
        head = 0 if self.shape.tied else counts.embedding_trained
        in_layers = max(1, counts.trained - counts.embedding_trained - head)
        left = 1 - min(1, max(0, reduced - head) / in_layers)
        # A tied head's gradient waits through the whole pass for the embedding's.
        waiting = counts.embedding_trained * self.shape.tied
        return {
            "activations": int(left * self.activations.kept_bytes) + self.activations.working_bytes,
            "gradients": width * (waiting + counts.largest_trained_in_layer),
            "one whole weight": self._whole_weight_bytes(),
        }

    def _whole_weight_bytes(self) -> int:
        """A 4-bit weight is widened for its product. DoRA takes the norms of its sum with the
        adapter's, which PEFT gets by passing an identity matrix through the adapter."""
        shape, setting = self.shape, self.setting
        largest = shape.largest_linear_tensor
        dora = 3 * largest + (largest // shape.hidden_size) ** 2 if setting.dora else 0
        return setting.width_bytes * (largest * bool(setting.quantization) + dora)

    def _early(self) -> Moments:
        kept = self.activations.kept_bytes
        head = self.setting.width_bytes * self.counts.embedding_trained
        return {
            LOSS: {"activations": kept, "logits": self.activations.logits_bytes},
            BACKWARD_START: {"activations": kept, "gradients": head},
            BACKWARD_LAYER: self._backward(0),
        }

    def _embedding_gradient_bytes(self) -> int:
        """If it is tied: the head's, its own and their sum."""
        copies = 3 if self.shape.tied else 1
        return copies * self.setting.width_bytes * self.counts.embedding_trained

    def _stage_0(self) -> Moments:
        setting, trained, gradients = self.setting, self.counts.trained, self.states.gradients_bytes
        moments = self._early()
        if setting.accumulation > 1:
            moments = {
                name: add(terms, {"gradients": gradients}) for name, terms in moments.items()
            }
        moments[BACKWARD_END] = add(
            self._backward(trained),
            {"gradients": gradients, "buckets": self._embedding_gradient_bytes() // 3},
        )
        moments[FIRST_REDUCTION] = {
            "gradients": gradients,
            "buckets": setting.width_bytes * min(trained, Setting.reduce_bucket_size),
        }
        # 16-bit gradients are copied to fp32. For its own Adam, DeepSpeed then flattens the copies.
        copies = (setting.width_bytes < FP32_BYTES) * (2 if setting.optimizer == "deepspeed" else 1)
        step = copies * FP32_BYTES * trained
        moments[STEP] = {"gradients": gradients, "step": step}
        return moments

    def _stages_1_and_2(self, last_rank: bool) -> Moments:
        setting, counts, width = self.setting, self.counts, self.setting.width_bytes
        size, is_offloaded = setting.reduce_bucket_size, setting.optimizer_place != "none"
        buckets = self._bucket_bytes() * (2 if setting.overlaps else 1)
        partition = 0 if is_offloaded else width * counts.shard
        norm = _FP64_BYTES * min(counts.largest_trained, counts.shard)
        # A bucket is flattened once more to be sent. A tensor that outgrows it goes by itself.
        sent = width * max(min(size, counts.trained), counts.largest_trained_in_layer)

        # The backward pass meets the last rank's parameters first. A rank makes room for its
        # gradients just after it has sent the first bucket with one of them.
        before_own = 0 if last_rank else counts.trained - counts.shard
        own_at = (before_own // size + 1) * size
        in_pass = counts.trained - counts.embedding_trained
        moments = self._early()
        if size <= in_pass:
            made = max(partition, norm * is_offloaded) if own_at == size else 0
            moments[FIRST_REDUCTION] = add(self._backward(size), {"buckets": max(sent, made)})
        if own_at + size <= in_pass:
            extra = {"buckets": sent, "gradients": partition}
            moments[LATER_REDUCTION] = add(self._backward(own_at + size), extra)
        last = max(width * counts.embedding_trained, sent * (size > in_pass), norm * is_offloaded)
        summed = self._embedding_gradient_bytes() + partition * (own_at <= in_pass)
        moments[BACKWARD_END] = {"gradients": max(summed, partition + last)}

        carried = {"buckets": buckets}
        is_carried = setting.accumulation > 1 or setting.fp32_gradients
        if is_carried and (setting.stage == 1 or not is_offloaded):
            carried["gradients"] = self.states.gradients_bytes
        elif setting.stage == 1 and not setting.overlaps:
            # Nothing is reduced before the pass has ended.
            end = max(self._embedding_gradient_bytes(), sent + max(partition, norm * is_offloaded))
            moments[BACKWARD_END] = {"gradients": self.states.gradients_bytes + end}
        # Buckets come with the first gradient. Stage 2 frees them after each pass, stage 1 after
        # the last of a step.
        at_loss = carried if is_carried and setting.stage == 1 else {**carried, "buckets": 0}
        moments = {
            name: add(terms, at_loss if name == LOSS else carried)
            for name, terms in moments.items()
        }
        if not is_offloaded:
            # The partition is flattened, then copied to fp32.
            copies = (width + FP32_BYTES * (width < FP32_BYTES)) * counts.shard
            adam = (FP32_BYTES - width) * counts.shard
            moments[STEP] = {"gradients": partition, "step": max(copies, norm, adam)}
        return moments

    def _stage_3(self) -> Moments:
        shape, setting, counts = self.shape, self.setting, self.counts
        width, size = setting.width_bytes, setting.reduce_bucket_size
        is_offloaded = setting.optimizer_place != "none"
        largest_part = share(counts.largest_trained, setting.ranks)
        # A bucket is copied into the ranks' order to be sent.
        sent = width * max(min(size, counts.trained), counts.largest_trained_in_layer)
        norm = _FP64_BYTES * min(largest_part, _NORM_PIECE) * is_offloaded
        moments = self._early()
        moments[FIRST_REDUCTION] = add(self._backward(size), {"buckets": sent + norm})
        last = width * counts.embedding_trained + sent + norm
        moments[BACKWARD_END] = {"gradients": max(self._embedding_gradient_bytes(), last)}

        # A lone rank's shard is the whole tensor, and is used where it lies.
        if setting.ranks > 1 or setting.parameter_place != "none":
            gathered = {"gathered layers": width * gathered_parameters(shape, setting)}
            moments = {name: add(terms, gathered) for name, terms in moments.items()}
            # DeepSpeed keeps recomputed frozen weights until the module around the checkpoint has
            # gone backward. In the pinned transformers that is the layer. It was the whole model in
            # the measured runs.
            if setting.lora_rank and setting.own_loop:
                held = stored(shape, setting).layer_parameters * setting.checkpointing
                layer = {"gathered layers": width * held}
                moments[BACKWARD_LAYER] = add(moments[BACKWARD_LAYER], layer)
            elif setting.lora_rank:
                whole = {"gathered layers": width * counts.total}
                moments[BACKWARD_END] = add(self._backward(counts.trained), whole)
        if not is_offloaded:
            # One sub-group's gradients are flattened, then copied to fp32.
            group = max(counts.sub_groups)
            copies = (width + FP32_BYTES * (width < FP32_BYTES)) * group
            adam = FP32_BYTES * group
            moments[STEP] = {"step": max(copies, adam, _FP64_BYTES * largest_part)}
        return moments


def add(first: Terms, second: Terms) -> Terms:
    total = dict(first)
    for name, size in second.items():
        total[name] = total.get(name, 0) + size
    return total


def fullest(moments: Moments) -> tuple[str, Terms]:
    return max(moments.items(), key=lambda moment: sum(moment[1].values()))

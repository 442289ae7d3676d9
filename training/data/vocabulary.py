"""Which tokens must stop the model, and which it may never have been trained on."""

import contextlib
from pathlib import Path

from zerolab.training.contract.vocabulary import Vocabulary
from zerolab.training.data.token_files import Summary
from zerolab.training.data.tokenizer import RunTokenizer
from zerolab.training.errors import RunError


def vocabulary_of(
    tokenizer: RunTokenizer, summaries: list[Summary], before: Vocabulary | None, folder: Path
) -> Vocabulary:
    """`before` is that of the run so far. A changed tokenizer is saved under `folder`."""
    inner = tokenizer.inner
    controls = {token for summary in summaries for token in summary.controls or ()}
    stops = {token for summary in summaries for token in summary.stops}
    is_unknown = not summaries or any(summary.controls is None for summary in summaries)
    is_new_to_chat = tokenizer.has_new_template
    with contextlib.suppress(RunError):  # the model has no template, or none that works
        end = inner.convert_tokens_to_ids(tokenizer.template.ending.token)
        # Also where the rows were written out with the template already.
        if end in controls or is_unknown:
            stops.add(end)
            # Base models may ship a template, but are not set to stop at its token.
            is_new_to_chat |= end not in (*tokenizer.model_stops, inner.eos_token_id)
    usual = {inner.bos_token_id, inner.eos_token_id}
    untrained = {*tokenizer.added, *tokenizer.named, *(controls - usual if is_new_to_chat else ())}
    controls = (controls - usual) | stops
    if before:  # its checkpoints have rows for these, and for no others
        untrained, controls = set(before.untrained), set(before.controls)
        stops.update(before.stops)
    saved = folder / "tokenizer"
    if tokenizer.is_changed:
        inner.save_pretrained(saved)
    return Vocabulary(
        tokenizer=saved if tokenizer.is_changed else None,
        added=tokenizer.added,
        stops=tuple(sorted({*stops, inner.eos_token_id} - {None})),
        end_of_text=inner.eos_token_id,
        untrained=tuple(sorted(untrained)),
        controls=tuple(sorted(controls)),
    )

"""Scores the base and then the export, and writes scores.json.

python -m zerolab.training.evaluation.compare CONTRACT_FOLDER
"""

import gc
import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from zerolab.training.contract.evaluation import Comparison, Sample, Score, Scores
from zerolab.training.contract.folder import CONTRACT_FOLDER, SCORES_FILE, TOKENS_FOLDER
from zerolab.training.contract.jobs import Evaluate, Train
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.data.groups import Group
from zerolab.training.data.prepared import Prepared
from zerolab.training.data.sampler import Sampler
from zerolab.training.data.token_files import Summary, is_whole
from zerolab.training.errors import RunError
from zerolab.training.evaluation import scoring
from zerolab.training.evaluation.models import Models


def compare(job: Evaluate) -> Scores:
    asked, trained = job.comparison, _contract_in(job.comparison.folder)
    models, tasks = Models(job, trained), _Tasks(asked) if asked.tasks else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.export)
    stops = sorted({*models.vocabulary.stops, tokenizer.eos_token_id} - {None})
    groups, has_text = _held_out(trained)
    wanted = (group.rows[0] for group in groups if not group.rows[0].is_rejected)
    rows = itertools.islice(wanted, asked.most_rows)
    questions = [scoring.question_in(row, has_text) for row in rows]

    def text_of(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    expected = [text_of(scoring.until_stop(q.expected, stops)).strip() for q in questions]
    scores, said = {}, {}
    for name, load in ("base", models.base), ("tuned", models.tuned):
        print(f"scoring the {name} model", flush=True)
        model = load()
        if tasks:
            tasks.score(name, model, tokenizer)
        loss, prefers_chosen = scoring.losses(model, groups)
        said[name] = [text_of(ids).strip() for ids in scoring.answers(model, questions, stops)]
        matches = [
            said[name][at] == expected[at] for at, q in enumerate(questions) if not q.is_text
        ]
        scores[name] = Score(
            loss=loss,
            exact_match=sum(matches) / len(matches) if matches else None,
            prefers_chosen=prefers_chosen,
        )
        del model
        gc.collect()
    samples = [
        Sample(prompt=text_of(question.prompt), expected=answer, base=base, tuned=tuned)
        for question, answer, base, tuned in zip(questions, expected, *said.values(), strict=True)
    ]
    return Scores(rows=len(groups), samples=samples, tasks=tasks.found if tasks else {}, **scores)


def _contract_in(folder: str) -> TrainContract:
    return Contract.read(Path(folder, CONTRACT_FOLDER)).of_kind(Train)


def _held_out(contract: TrainContract) -> tuple[Sequence[Group], bool]:
    """Also returns whether any of them are plain text."""
    run, submission = contract.run, contract.submission
    if not (run.eval_data or run.eval_fraction):
        return (), False
    prepared = Prepared.read(tokens := Path(submission.folder, TOKENS_FOLDER))
    if not prepared.trained and submission.resumes:  # it has only exported a checkpoint
        return _held_out(_contract_in(submission.resumes))
    if not all(map(is_whole, [*prepared.trained, *filter(None, [prepared.evaluated])])):
        raise RunError(
            f"the token files of {submission.id} are gone from the cache; train it again, or "
            "resume it for more steps, which makes them anew"
        )
    entries = [prepared.evaluated] if prepared.evaluated else prepared.trained
    groups = Sampler(tokens, run, contract.ds_config["train_batch_size"]).held_out
    return groups, any(Summary.read(entry).is_text for entry in entries)


class _Tasks:
    def __init__(self, asked: Comparison) -> None:
        """Before any model is loaded."""
        from lm_eval.tasks import TaskManager

        self._asked, self._manager = asked, TaskManager(include_path=asked.task_folder)
        self.found: dict[str, dict[str, dict[str, float]]] = {}
        if unknown := [task for task in asked.tasks if not self._manager.match_tasks([task])]:
            raise RunError(f"lm-eval has no task {unknown[0]}; check it, or give --task-folder")

    def score(self, name: str, model: Any, tokenizer: Any) -> None:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        results = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, backend="causal"),
            tasks=self._manager.match_tasks(list(self._asked.tasks)),
            limit=self._asked.task_limit,
            task_manager=self._manager,
            log_samples=False,
        )
        for task, metrics in results["results"].items():
            self.found.setdefault(task, {})[name] = {
                metric.removesuffix(",none"): value
                for metric, value in metrics.items()
                if isinstance(value, float) and math.isfinite(value)
            }


if __name__ == "__main__":
    read = Contract.read(Path(sys.argv[1])).of_kind(Evaluate)
    text = compare(read.run).model_dump_json(indent=2)
    Path(read.submission.folder, SCORES_FILE).write_text(text + "\n", "utf-8")

"""Data files, and a small tokenizer that gives back every byte of a text."""

import csv
import io
import itertools
import json
import shutil
from pathlib import Path

from zerolab.training.contract.data_settings import DataEntry
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.results import DataReport
from zerolab.training.contract.spec import Contract
from zerolab.training.data.preparation import digest, prepare
from zerolab.training.data.sampler import Sampler
from zerolab.training.data.validate import Reading

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def write_tokenizer(folder, template=CHATML, controls=()):
    """A token for each byte. Like Llama's, it puts <s> before a text."""
    import tokenizers
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|eot|>", "<|user|>", "<|assistant|>", *controls])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return wrapped


def run_spec(**changes):
    run = {
        "name": "a", "model": {"name": "m", "kind": "hub"}, "data": "d.txt", "workers": 1,
        "accelerator": "cpu", "sequence_length": 512, "epochs": 1, "steps": None, "seed": 0,
        "checkpoint_steps": 1, "pods": None,
    }  # fmt: skip
    return Train(**run | changes)


def contract_for(folder, data, eval_data=None, resumes=None, **run):
    """Submissions in one parent folder share a cache."""
    eval_data = eval_data and str(eval_data)
    data = data if isinstance(data, list) else str(data)
    paths = [entry["path"] for entry in data] if isinstance(data, list) else data
    submission = {
        "id": folder.name, "folder": str(folder), "data_path": paths, "model_path": None,
        "eval_data_path": eval_data, "cache_folder": str(folder.parent / "cache"),
        "resumes": resumes and str(resumes),
    }  # fmt: skip
    return Contract(run_spec(data=data, eval_data=eval_data, submission=submission, **run), {})


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def as_lines(records, escaped=False):
    return "".join(json.dumps(record, ensure_ascii=escaped) + "\n" for record in records)


def as_table(records, delimiter=","):
    def cell(value):
        return value if isinstance(value, str) else json.dumps(value)

    rows = [list(records[0]), *(map(cell, record.values()) for record in records)]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def as_parquet(records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


def marked(tokenizer, row):
    """The row's text, with what is learned in «these»."""
    parts = itertools.groupby(zip(row.ids.tolist(), row.learned, strict=True), lambda t: t[1])
    texts = ((learned, tokenizer.decode([token for token, _ in part])) for learned, part in parts)
    return "".join(f"«{text}»" if learned else text for learned, text in texts)


class Bench:
    """Prepares files in one folder, with `write_tokenizer`'s tokenizer as the model."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count()
        self.use(CHATML)

    def use(self, template, controls=()):
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        self.tokenizer = write_tokenizer(self.folder / "model", template, controls)

    def file(self, content, name="d.jsonl"):
        content = as_lines(content) if isinstance(content, list) else content
        file = self.folder / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def prepare(self, file, global_batch=1000, model_limit=None, **run):
        self.last = self.folder / f"run-{next(self.numbers)}"
        contract = contract_for(self.last, file, **run)
        tokens = prepare(contract, self.folder / "model", model_limit)
        return Sampler(tokens, contract.run, global_batch), digest(tokens)

    @property
    def report(self):
        return DataReport.model_validate_json((self.last / "data.json").read_bytes())

    @property
    def notes(self):
        return "\n".join(self.report.notes)

    def texts(self, groups):
        return sorted(marked(self.tokenizer, row) for group in groups for row in group.rows)

    def trained(self, records, template=None, **run):
        if template:
            self.use(template)
        file = records if isinstance(records, Path) else self.file(records)
        return self.texts(self.prepare(file, **run)[0].batch(1))


def read_examples(file, data_format=None, columns=None):
    """Each with its place, and the `Reading` that has the notes."""
    reading = Reading(str(file), DataEntry(path=str(file), format=data_format, columns=columns))
    return list(reading.examples(reading.text_records(file))), reading

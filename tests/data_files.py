"""Data files, and a small tokenizer that gives back every byte of a text."""

import csv
import io
import itertools
import json

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import Contract

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def write_tokenizer(folder, template=CHATML):
    """A token for each byte. Like Llama's, it puts <s> before a text."""
    import tokenizers
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|eot|>", "<|user|>", "<|assistant|>"])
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
    submission = {
        "id": folder.name, "folder": str(folder), "data_path": str(data), "model_path": None,
        "eval_data_path": eval_data, "cache_folder": str(folder.parent / "cache"),
        "resumes": resumes and str(resumes),
    }  # fmt: skip
    return Contract(run_spec(data=str(data), eval_data=eval_data, submission=submission, **run), {})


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

"""Data is never all in memory. With -s, this prints the figures in docs/member/data.md."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from data_files import as_lines, as_parquet, as_table, chat

FEW, MANY = 1_500, 15_000
"""Rows of 1,600 characters, so the larger file has 23 MiB of text."""
SAVE = {
    "txt": lambda pairs: "\n".join(map("".join, pairs)).encode(),
    "json": lambda pairs: json.dumps([{"text": q + a} for q, a in pairs]).encode(),
    "csv": lambda pairs: as_table([{"prompt": q, "completion": a} for q, a in pairs]).encode(),
    "jsonl": lambda pairs: as_lines(chat(*pair) for pair in pairs).encode(),
    "parquet": lambda pairs: as_parquet([{"text": q + a} for q, a in pairs]),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_times_the_rows_take_about_the_same_memory(tmp_path):
    chance = random.Random(0)
    numbers = (" ".join(f"{number:05}") for number in range(2 * MANY))  # so that rows differ
    halves = [f"{number} {chance.randbytes(384).hex(' ', 12)} " for number in numbers]
    pairs = list(zip(halves[::2], halves[1::2], strict=True))
    files = {f"{count}.{kind}": count for kind in SAVE for count in (FEW, MANY)}
    for name, count in files.items():
        (tmp_path / name).write_bytes(SAVE[name.partition(".")[2]](pairs[:count]))
    script = Path(__file__).with_name("data_peak.py")
    paths = os.pathsep.join(map(str, script.parents[1:3]))
    env = {**os.environ, "PYTHONPATH": paths, "TOKENIZERS_PARALLELISM": "false"}
    output = subprocess.check_output([sys.executable, script, *files], cwd=tmp_path, env=env)
    peaks = json.loads(output.splitlines()[-1])
    assert {name: peak["rows"] for name, peak in peaks.items()} == files
    mib = {kind: [peaks[f"{count}.{kind}"]["mib"] for count in (FEW, MANY)] for kind in SAVE}
    print(f"peak MiB with {FEW} and {MANY} rows: {mib}")
    assert all(many - few < 15 for few, many in mib.values()), mib

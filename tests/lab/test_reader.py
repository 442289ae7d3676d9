import pytest
from labs import EXAMPLE, TINYLLAMA, example, plan_of, problems_of

from zerolab.errors import UsageError
from zerolab.lab.units import GIB


def with_run(line):
    return f"kubeconfig: k\nruns:\n  a:\n    model: {TINYLLAMA}\n    data: d.txt\n    {line}"


@pytest.mark.parametrize("size", ["64GB", "64Gi", "64 GiB", "64g", "65536Mi", "'0.0625 TB'"])
def test_sizes_mean_what_their_writer_meant(tmp_path, size):
    plan = plan_of(tmp_path, f"kubeconfig: k\nquota: {{cpu: 16, memory: {size}}}")
    assert plan.quota.memory_bytes == 64 * GIB


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("learning_rate: 2e-5", "learning_rate", 2e-5),
        ("learning_rate: '3E-4'", "learning_rate", 3e-4),
        ("learning_rate: .5", "learning_rate", 0.5),
        ("steps: 1e3", "steps", 1000),
        ("steps: 1_000", "steps", 1000),
        ("steps: '12'", "steps", 12),
        ("steps:", "steps", None),
        ("seed: 007", "seed", 7),
        ("precision: FP32", "precision", "fp32"),
        ("cpu_per_worker: 1.5", "cpu_per_worker_millis", 1500),
        ("<<: {seed: 4, data: other.txt}", "data", "d.txt"),
        ("<<: [{seed: 4}, {seed: 5}]", "seed", 4),
    ],
)
def test_values_are_read_as_meant(tmp_path, line, field, value):
    assert getattr(plan_of(tmp_path, with_run(line)).lab.runs["a"], field) == value


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("RTX 3090", "rtx-3090"),
        ("rtx3090", "rtx-3090"),
        ("NVIDIA GeForce RTX 3090 Ti", "rtx-3090-ti"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("Tesla V100-PCIE-32GB", "v100-32gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("A6000", "rtx-a6000"),
        (3090, "rtx-3090"),
    ],
)
def test_cards_are_known_by_any_usual_name(tmp_path, spelling, name):
    lab = example()
    lab["nodes"]["gpu-1"]["gpus"]["model"] = spelling
    assert plan_of(tmp_path, lab).nodes["gpu-1"].card.name == name


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\nencryptionsalt: v1:abc\n{text.rstrip()}".encode(),
    ],
)
def test_however_it_was_saved_the_lab_is_the_same(tmp_path, save):
    assert plan_of(tmp_path, save(EXAMPLE.read_text())).lab == plan_of(tmp_path, example()).lab


@pytest.mark.parametrize(
    ("line", "path", "message", "fix"),
    [
        ("globl_batch: 8", "globl_batch", "not a known key", "did you mean global_batch?"),
        ("lr: 1e-4", "lr", "not a known key", "did you mean learning_rate?"),
        ("stage: 3", "stage", "not a known key", "zero: {stage: ...}"),
        ("zero: {stage:3}", "zero.stage:3", "not a known key", "stage: 3"),
        ("zero: 3", "zero", "keys are needed", "{stage: ..., offload: ...,"),
        ("zero: {stage: 4}", "zero.stage", "4 is too large", "at most 3"),
        ("zero: {offload: optimiser}", "zero.offload", "optimiser", "did you mean optimizer?"),
        ("hf_token:", "hf_token", "not a known key", "config set --secret"),
        ("steps: 010", "steps", "octal number 8", "write 10"),
        ("revision: 1.30", "revision", "reads 1.30 as the number 1.3", '"1.30"'),
        ("revision: 2026-12-25", "revision", "as a date", '"2026-12-25"'),
        ("data: e.txt", "data", "twice, on lines 7 and 8", "keep one"),
        ("steps: 1,000", "steps", "1,000 is not a whole number", "digits alone"),
        ("steps: 1:00", "steps", "1:00 is not a whole number", "digits alone"),
        ("steps: true", "steps", "not a whole number", "digits alone"),
        ("learning_rate: 0", "learning_rate", "too small", "more than 0"),
        ("learning_rate: 1e999", "learning_rate", "not a number", "2e-5"),
        ("memory_per_worker: 16", "memory_per_worker", "16 has no unit", "16Gi"),
        ("revision: \u201cmain\u201d", "revision", "typographic quotes", "plain quotes"),
        ("lora: {r: 8}", "lora.r", "not a known key", "did you mean rank?"),
        ("micro_batch: auto", "micro_batch", "not a value", "leave the key out"),
        ("zero: {offload: cpu}", "zero.offload", "what goes to RAM", "use optimizer"),
        ("lora: 8", "lora", "keys are needed", "{rank: ..."),
        ("lora: {dropout: 1}", "lora.dropout", "too large", "less than 1"),
    ],
)
def test_a_bad_value_gets_its_place_cause_and_fix(tmp_path, line, path, message, fix):
    # Offline, another revision cannot be locked either.
    [problem] = (p for p in problems_of(tmp_path, with_run(line)) if "not locked" not in p.message)
    assert (problem.path, problem.line) == (f"runs.a.{path}", 8)
    assert message in problem.message
    assert fix in problem.fix


def test_a_misspelt_key_is_not_also_missing(tmp_path):
    [problem] = problems_of(tmp_path, "kubeconfig: k\nruns: {a: {modle: x, data: d.txt}}")
    assert problem.fix == "did you mean model?"


def test_a_key_that_is_indented_too_little_is_one_problem(tmp_path):
    [problem] = problems_of(tmp_path, with_run("") + "\n  zero: {stage: 3}")
    assert (problem.path, problem.fix) == ("runs.zero", "indent it under its entry's name")


def test_a_name_that_kubernetes_would_refuse_gets_a_better_one(tmp_path):
    [problem] = problems_of(tmp_path, with_run("").replace("  a:", "  Llama3.1_$(sft):"))
    assert problem.fix == "call it llama3-1-sft"


def test_problems_of_spelling_and_of_arithmetic_come_in_one_pass(tmp_path):
    lab = example(global_batch=50)
    lab["runs"]["other"] = {"model": TINYLLAMA, "data": "d.txt", "sed": 1}
    paths = [problem.path for problem in problems_of(tmp_path, lab)]
    assert paths == ["runs.optimization-run.global_batch", "runs.other.sed"]


@pytest.mark.parametrize(
    ("content", "path", "words"),
    [
        (b"", "zerolab:lab", "is missing"),
        (b"sandbox: {}\n", "zerolab:lab", "is missing"),
        (b"config:\n  zerolab:lab: [1]\n", "zerolab:lab", "keys are needed"),
        (b"config:\n  zerolab:lab: {sandbox: }\n  runs: {}\n", "runs", "stands beside"),
        (b"config:\n  zerolab:lab: {sandbox: }\nruns: {}\n", "runs", "stands beside"),
        (
            b"config:\n  zerolab:lab: {sandbox: }\n  zerolab:hf_token: hf_abc\n",
            "zerolab:hf_token",
            "plain text",
        ),
    ],
)
def test_a_lab_or_secret_in_the_wrong_place_is_named(tmp_path, content, path, words):
    [problem] = problems_of(tmp_path, content)
    assert problem.path == path
    assert words in problem.message
    assert "hf_abc" not in str(problem)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"config:\n\tzerolab:lab: {}\n", "line 2"),
        ("a:\u00a01\nb: 2\n".encode(), r"a:\\xa01"),
        (b"config: {zerolab:lab: \xff}", "UTF-8"),
        (b"#" * 2**21, "too large"),
        (b"[" * 200, "too large"),
        (b"a: &a [*a]", "too large"),
        (LAUGHS.encode(), "too large"),
    ],
    ids=["tab", "no-break", "encoding", "size", "depth", "cycle", "aliases"],
)
def test_an_unreadable_file_is_refused(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        plan_of(tmp_path, content)


def test_a_key_written_with_dots_is_shown_nested(tmp_path):
    [problem] = problems_of(tmp_path, "sandbox: {}\nstorage.protect: false")
    assert problem.fix == "nest it: storage: {protect: ...}"

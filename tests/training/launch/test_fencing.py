"""A head that is preempted or replaced, beside the one that follows it."""

import pytest

from zerolab.training.contract import events, pausing
from zerolab.training.contract.events import Phase
from zerolab.training.contract.folder import PAUSED_FILE, POD_FILE
from zerolab.training.launch import fencing, preemption


@pytest.fixture
def in_pod(monkeypatch):
    return lambda name: monkeypatch.setenv(fencing.POD_VARIABLE, name)


def phases(folder):
    return [event.phase for event in events.read(folder)]


def test_a_preempted_head_asks_for_a_checkpoint_and_then_may_do_no_more(tmp_path, in_pod):
    in_pod("old")
    fencing.claim(tmp_path)
    events.record(tmp_path, Phase.TRAINING)
    (tmp_path / PAUSED_FILE).write_text("7")
    assert not fencing.is_fenced(tmp_path)
    preemption.hold_on(tmp_path, is_head=True)
    assert fencing.is_fenced(tmp_path) and pausing.is_asked(tmp_path)
    assert phases(tmp_path) == [Phase.TRAINING, Phase.WAITING]
    in_pod("new")
    fencing.claim(tmp_path)
    assert not fencing.is_fenced(tmp_path)


def test_a_replaced_head_neither_acts_nor_pauses_its_successor(tmp_path, in_pod):
    for pod in "old", "new":
        in_pod(pod)
        fencing.claim(tmp_path)
    events.record(tmp_path, Phase.TRAINING)
    in_pod("old")
    assert fencing.is_fenced(tmp_path)
    preemption.hold_on(tmp_path, is_head=True)
    assert not pausing.is_asked(tmp_path) and phases(tmp_path) == [Phase.TRAINING]
    in_pod("new")
    assert not fencing.is_fenced(tmp_path)


def test_a_head_that_was_preempted_before_its_program_began_claims_nothing(
    tmp_path, in_pod, monkeypatch
):
    halted = []
    monkeypatch.setattr(fencing, "halt_if_fenced", lambda f: halted.append(fencing.is_fenced(f)))
    in_pod("early")
    preemption.hold_on(tmp_path, is_head=True)
    fencing.claim(tmp_path)
    assert halted == [True] and not (tmp_path / POD_FILE).exists() and not phases(tmp_path)


def test_a_claim_that_a_full_disk_has_cut_does_not_keep_the_failure_from_being_told(
    tmp_path, in_pod
):
    in_pod("only")
    (tmp_path / POD_FILE).touch()
    assert not fencing.is_fenced(tmp_path)

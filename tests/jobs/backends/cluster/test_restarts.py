"""An API server that restarts is first silent, and then for a moment refuses everyone."""

from unittest import mock

import pytest

from zerolab.checks import Check
from zerolab.errors import UnreachableError
from zerolab.jobs.backends.cluster import submit
from zerolab.kube import ApiError
from zerolab.verify import checks

SILENT, REFUSED = UnreachableError("no answer"), ApiError(403, "forbidden")
RUNNING, ENDED = mock.Mock(ended=False), mock.Mock(ended=True)


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    monkeypatch.setattr(submit, "POLL_S", 0)
    monkeypatch.setattr(checks, "_RETRY_S", 0)


def followed(monkeypatch, *answers):
    monkeypatch.setattr(submit, "open_files", mock.MagicMock())
    monkeypatch.setattr(submit, "look", mock.Mock(side_effect=answers))
    return list(submit.follow(None, None))


def test_a_run_is_followed_across_it(monkeypatch):
    assert followed(monkeypatch, RUNNING, SILENT, REFUSED, REFUSED, ENDED) == [RUNNING, ENDED]


def test_a_refusal_that_follows_an_answer_ends_the_following(monkeypatch):
    with pytest.raises(ApiError):
        followed(monkeypatch, SILENT, RUNNING, REFUSED, ENDED)


def test_verify_waits_it_out_if_asked_to_wait(monkeypatch):
    passed = [Check("nodes", "ok", "Ready")]
    monkeypatch.setattr(
        checks, "_run_once", mock.Mock(side_effect=[REFUSED, SILENT, REFUSED, passed])
    )
    with pytest.raises(ApiError):
        checks.run_checks(None, None)
    assert checks.run_checks(None, None, wait_s=600) == passed

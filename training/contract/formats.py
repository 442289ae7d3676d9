"""Reads run.json in every format that a release has written."""

import json
from typing import Any

from pydantic import TypeAdapter

from zerolab.training.contract.jobs import NO_MODEL, AnyJob, Job, Script, Serve, Shell, Train
from zerolab.training.errors import RunError


def read_job(text: bytes) -> Job:
    """Raises ValueError if the file is damaged."""
    content = json.loads(text)
    version = content.get("format_version") if isinstance(content, dict) else None
    if version == 1:
        return _from_format_1(content)
    if version != 2:
        raise RunError(
            f"run.json has format {version}, and this release reads 1 and 2; "
            "run `pulumi up` and `zerolab train` with the same release of zerolab"
        )
    job: Job = TypeAdapter(AnyJob).validate_python(content)
    return job


def _from_format_1(content: dict[str, Any]) -> Job:
    """Every job had a training run's keys. `script` and `serving` told the other kinds.

    Long rows were always cut.
    """
    script = content.get("script")
    kind: type[Job] = Train
    if content.get("serving"):
        kind, content = Serve, {**content, "model": NO_MODEL}
    elif script:
        kind = Script if script.get("path") else Shell
    keys = {**content, "code": script, "long_rows": "cut", "format_version": 2}
    return kind(**{key: value for key, value in keys.items() if key in kind.model_fields})

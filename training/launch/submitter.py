"""Submits the entrypoint to a RayJob's cluster, and ends when that has.

KubeRay's own command imports Ray three times for it. This one takes the entrypoint as its argument.
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from http import HTTPStatus
from http.client import HTTPException
from typing import Any

_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_POLL_S = 1


def _call(path: str, body: dict[str, str] | None = None) -> Any:
    request = urllib.request.Request(
        f"http://{os.environ['RAY_DASHBOARD_ADDRESS']}/api/jobs/{path}",
        data=json.dumps(body).encode() if body else None,
        headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"},
    )
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def _has_ended(name: str, entrypoint: str) -> bool:
    try:
        job = _call(name)
    except urllib.error.HTTPError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
        # At first, and whenever a lost head has been replaced.
        _call("", {"entrypoint": entrypoint, "submission_id": name})
        return False
    if job["status"] in _ENDED:
        print(job["message"])
    return job["status"] in _ENDED


def main(entrypoint: str) -> None:
    while True:
        try:
            if _has_ended(os.environ["RAY_JOB_SUBMISSION_ID"], entrypoint):
                return
        except (OSError, HTTPException) as error:  # KubeRay ends a job whose head stays away
            print(f"waiting for the Ray head: {error}")
        time.sleep(_POLL_S)


if __name__ == "__main__":
    main(sys.argv[1])

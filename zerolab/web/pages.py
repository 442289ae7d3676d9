"""The pages: the lab, a run, and runs compared."""

import contextlib
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from rich.filesize import decimal

from zerolab.drift.last import last_answer
from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.history import fetch_history
from zerolab.jobs.overview import read_overview
from zerolab.jobs.submissions import Ref
from zerolab.jobs.usage import read_accounts
from zerolab.lab.stack import Stack
from zerolab.report import comparison, page
from zerolab.report.charts import COLOURS
from zerolab.training.contract.folder import LOG_FILE
from zerolab.web.server import Query

_PER_PAGE = 25
_LOG_BYTES = 2**16
_USAGE_DAYS = 30
_ESCAPES = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class Pages:
    def __init__(
        self,
        name: str,
        token: str,
        connect: Callable[[], AbstractContextManager[Backend]],
        stack: Stack | None,
    ) -> None:
        """`stack` is the administrator's, whose last drift answer is shown."""
        self._name, self._token, self._connect, self._stack = name, token, connect, stack
        self._templates, self._nonce = page.templates(Path(__file__).parent), secrets.token_hex(16)
        self._templates.filters |= {"size": decimal, "seconds": _seconds}
        self._one_at_a_time, self._connection = threading.Lock(), contextlib.ExitStack()
        self._open: Backend | None = None
        self._stopping: dict[str, str] = {}
        """By submission, what became of the request to stop it."""

    def answer(self, method: str, path: str, query: Query) -> tuple[HTTPStatus, str]:
        routes = {
            ("GET", "/"): self._lab,
            ("GET", "/run"): self._run,
            ("GET", "/compare"): self._compare,
            ("POST", "/stop"): self._stop,
        }
        try:
            if not (route := routes.get((method, path))):
                raise UsageError("there is no such page")
            # A connection that has long been unused may have been closed, so it gets a second try.
            with contextlib.suppress(UnreachableError), self._backend() as backend:
                return HTTPStatus.OK, route(backend, query)
            with self._backend() as backend:
                return HTTPStatus.OK, route(backend, query)
        except ZerolabError as error:
            status = (
                HTTPStatus.NOT_FOUND if isinstance(error, UsageError) else HTTPStatus.BAD_GATEWAY
            )
            return status, self._render("trouble.html", error=error)

    @contextlib.contextmanager
    def _backend(self) -> Iterator[Backend]:
        with self._one_at_a_time:
            try:
                self._open = self._open or self._connection.enter_context(self._connect())
                yield self._open
            except UnreachableError:
                self._open = None
                self._connection.close()
                raise

    def _link(self, path: str, **query: object) -> str:
        return f"{path}?{urlencode({**query, 'token': self._token})}"

    def _render(self, name: str, **values: object) -> str:
        common = {"frame": "live.html", "lab_name": self._name, "link": self._link}
        common |= {"token": self._token, "nonce": self._nonce, "stopping": self._stopping}
        return self._templates.get_template(name).render({"now": time.time(), **common, **values})

    def _lab(self, backend: Backend, query: Query) -> str:
        every, search = backend.submissions(None), query.get("find", [""])[0].strip()
        words = search.lower().split()
        found = [r for r in reversed(every) if all(w in f"{r.run} {r.id} {r.user}" for w in words)]
        active = {ref.id for ref in backend.active()}
        found.sort(key=lambda ref: ref.id not in active)
        pages, asked = math.ceil(len(found) / _PER_PAGE) or 1, query.get("page", [""])[0]
        number = min(max(1, int(asked)), pages) if re.fullmatch(r"\d{1,9}", asked) else 1
        since = time.time() - _USAGE_DAYS * 86400
        usage = read_accounts(backend.files, since).between(since, time.time())
        return self._render(
            "lab.html",
            lab=read_overview(backend, found[(number - 1) * _PER_PAGE :][:_PER_PAGE]),
            user=backend.user,
            own={ref.id for ref in every},
            search=search,
            count=len(found),
            number=number,
            pages=pages,
            usage=sorted(usage.items(), key=lambda each: (-each[1].gpu_hours, -each[1].cpu_hours)),
            usage_days=_USAGE_DAYS,
            has_stack=bool(self._stack),
            drift=self._stack and last_answer(self._stack),
        )

    def _refs(self, backend: Backend, query: Query, least: int, most: int) -> list[Ref]:
        """Only those that the caller's own `zerolab status` lists."""
        known = {ref.id: ref for ref in backend.submissions(None)}
        if not least <= len(asked := dict.fromkeys(query.get("id", []))) <= most:
            wanted = f"from {least} to {most} runs" if least < most else "one run"
            raise UsageError(f"this page takes {wanted}, and got {len(asked)}")
        if missing := [which for which in asked if which not in known]:
            raise UsageError(f"you have no submission {missing[0]}")
        return [known[which] for which in asked]

    def _run(self, backend: Backend, query: Query) -> str:
        [ref] = self._refs(backend, query, 1, 1)
        values = page.values(backend.look(ref), fetch_history(backend.files, ref))
        [log] = backend.files.ends({f"{ref.folder}/{LOG_FILE}": _LOG_BYTES})
        text = _ESCAPES.sub("", log.decode(errors="replace"))
        is_cut = len(log) == _LOG_BYTES
        return self._render("run.html", **values, log=text.partition("\n")[2] if is_cut else text)

    def _compare(self, backend: Backend, query: Query) -> str:
        refs = self._refs(backend, query, 2, COLOURS)
        runs = comparison.compared(
            [(backend.look(r), fetch_history(backend.files, r)) for r in refs]
        )
        return self._render("comparison.html", **comparison.values(runs))

    def _stop(self, backend: Backend, query: Query) -> str:
        """Beside the pages, since a run may take minutes to save."""
        [ref] = self._refs(backend, query, 1, 1)

        def stop() -> None:
            try:
                with self._connect() as own:
                    own.save_and_stop(ref, lambda: None)
                del self._stopping[ref.id]
            except ZerolabError as error:
                self._stopping[ref.id] = f"It could not be stopped: {error.message}"

        if self._stopping.get(ref.id) != "":
            self._stopping[ref.id] = ""
            threading.Thread(target=stop, daemon=True).start()
        return ""


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()

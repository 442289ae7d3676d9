"""The HTTP side: who may ask, and what a browser may do with the answer."""

import contextlib
import hmac
import re
import secrets
import socket
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

Query = Mapping[str, list[str]]
Answer = Callable[[str, str, Query], tuple[HTTPStatus, str]]
"""From a method, a path and a query to a status and a page."""

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # each page has the rest
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server(ThreadingHTTPServer):
    """The token is in every address, since a cookie would go to every port of this computer."""

    answer: Answer

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.token = listener, secrets.token_urlsafe(24)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        query, kind = parse_qs(address.query), "text/html"
        if refusal := self._refusal(query):
            (status, page), kind = (HTTPStatus.FORBIDDEN, refusal), "text/plain"
        else:
            status, page = self.server.answer(self.command, address.path, query)
        body = page.encode(errors="replace")
        self.send_response_only(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):  # the reader has gone on to another page
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def _refusal(self, query: Query) -> str:
        host = self.headers.get("Host", "")
        # Any port, which an SSH tunnel may change. Another name is a site that points at loopback.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost)(:\d+)?", host):
            return "This page answers only as 127.0.0.1 or localhost."
        is_own = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if not is_own or self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return "This page answers no other site. Paste its address into the browser."
        given = query.get("token", [""])[0]
        if not hmac.compare_digest(given.encode(), self.server.token.encode()):
            return "Open the whole address that `zerolab web` has printed, with its token."
        return ""

    def log_message(self, *_: object, **__: object) -> None:
        """Every line would have the token."""

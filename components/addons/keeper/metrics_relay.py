"""Repeats Kueue's metrics over HTTP.

Kueue wants a token, which the API server's proxy does not pass on.
"""

import ssl
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")


class Relay(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        headers = {"Authorization": f"Bearer {TOKEN.read_text()}"}
        # Kueue makes this port's certificate anew at each start, and signs it itself.
        trust = ssl.create_default_context()
        trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
        try:
            request = urllib.request.Request(sys.argv[1], headers=headers)
            with urllib.request.urlopen(request, timeout=8, context=trust) as response:
                kind, text = response.headers["Content-Type"], response.read()
        except OSError as error:
            self.send_error(502, explain=f"Kueue did not answer: {error}")
            return
        self.send_response_only(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text)


if __name__ == "__main__":
    ThreadingHTTPServer(("", int(sys.argv[2])), Relay).serve_forever()

"""An endpoint on loopback that answers a prompt with its reverse, or misbehaves."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def usage_of(prompt):
    return {"prompt_tokens": len(prompt), "completion_tokens": 2 * len(prompt) + 1}


@contextlib.contextmanager
def endpoint(fault=lambda prompt, attempt: None):
    """`fault` gives None, "stall", "drop", or a status with headers and a body."""
    seen = SimpleNamespace(asked=[], answered=[], bodies=[], times=[], in_flight=0, most=0)
    lock, closing = threading.Lock(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
            with lock:
                attempt = seen.asked.count(prompt)
                seen.asked.append(prompt)
                seen.bodies.append(
                    {**body, "path": self.path, "key": self.headers["Authorization"]}
                )
                seen.times.append(time.monotonic())
                seen.in_flight += 1
                seen.most = max(seen.most, seen.in_flight)
            outcome = fault(prompt, attempt)
            with lock:
                seen.in_flight -= 1
            if outcome in ("stall", "drop"):
                closing.wait(60 * (outcome == "stall"))
                self.close_connection = True
                return
            text = prompt[::-1]
            choice = {"message": {"content": text}} if "messages" in body else {"text": text}
            good = {"choices": [{**choice, "finish_reason": "stop"}], "usage": usage_of(prompt)}
            status, headers, content = outcome or (200, {}, good)
            if not outcome:
                seen.answered.append(prompt)
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(data)}
            for name, value in {**usual, **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            pass  # a client that has gone

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield seen
        finally:
            closing.set()
            server.shutdown()


def failure(status, message="no", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, headers, {"error": {"message": message}}


def reply(finish_reason="stop", usage=(10, 20), reasoning_tokens=0, **message):
    counts = usage and {
        "prompt_tokens": usage[0],
        "completion_tokens": usage[1],
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
    choice = {"message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return 200, {}, {"choices": [choice], "usage": counts}

"""Model servers for tests: the server in this process, and the whole command."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import torch
from lab_project import kill
from transformers import AutoModelForCausalLM, AutoTokenizer

from zerolab.training.contract.serving import Serving, key_digest
from zerolab.training.serve.server import serve

KEY = "the-key"


class Server:
    def __init__(self, url, key=KEY):
        self.client = openai.OpenAI(
            base_url=url,
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.http = httpx.Client(
            base_url=url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"},
            trust_env=False,
            timeout=120,
        )
        self.url, self.model = url, self.client.models.list().data[0].id

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def metric(self, name):
        text = self.http.get("/metrics").text
        found = re.search(rf"^(?:zerolab_serve_)?{re.escape(name)} (\S+)$", text, re.MULTILINE)
        return float(found[1]) if found else 0


@contextlib.contextmanager
def in_this_process(folder, **changes):
    sizes = {"context": 128, "cache_tokens": 128 * 16, "key_digest": key_digest(KEY)}
    settings, made = Serving(name="tiny", model_path=str(folder), **sizes | changes), {}
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

    async def run():
        made["stop"] = partial(
            asyncio.get_running_loop().call_soon_threadsafe, asyncio.current_task().cancel
        )
        with contextlib.suppress(asyncio.CancelledError):
            await serve(settings, 0, listener, lambda routes: made.update(routes=routes))

    with ThreadPoolExecutor() as pool:
        running = pool.submit(asyncio.run, run())
        while "routes" not in made:
            if running.done():
                running.result()
            time.sleep(0.02)
        try:
            server = Server(url)
            server.routes, server.running = made["routes"], running
            yield server
        finally:
            if not running.done():
                made["stop"]()


@contextlib.contextmanager
def announced(process, key=None):
    """`process` is `zerolab serve --json`. It gets Ctrl-C at the end, and must then succeed."""
    with process:
        try:
            lines = []
            while (line := process.stdout.readline()) not in ("", "}\n"):
                lines.append(line)
            told = json.loads("".join(lines) + "}")
            assert told["ok"], told
            server = Server(told["url"], told["api_key"] or key)
            server.told, server.process = told, process
            yield server
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0, process.stderr.read()
        finally:
            kill(process)


def plainly(folder, prompts, most):
    """What transformers writes after each by itself, at temperature 0."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        given = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        [tokens] = model.generate(**given, max_new_tokens=most, do_sample=False, pad_token_id=0)
        before, after = (
            tokenizer.decode(each, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for each in (given["input_ids"][0], tokens)
        )
        texts.append(after[len(before) :])
    return texts

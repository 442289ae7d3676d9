"""The server's Prometheus metrics, which are the same for every engine."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from zerolab.training.serve.gate import Gate

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, gate: Gate) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "zerolab_serve", "registry": self.registry}
        self.requests = Counter("requests", "Requests to generate, by status.", ["status"], **own)
        self.tokens = Counter("tokens", "Tokens read and generated.", ["kind"], **own)
        self.queue_s, self.first_token_s, self.token_s, self.answer_s = (
            Histogram(f"{name}_seconds", text, buckets=_SECONDS, **own)
            for name, text in (
                ("queue", "From arrival to a place in the batch."),
                ("first_token", "From arrival to the first token."),
                ("token", "Between two tokens of one answer."),
                ("answer", "From arrival to the last token."),
            )
        )
        for name, text, read in (
            ("waiting", "Prompts in the queue.", lambda: gate.waiting),
            ("batch_size", "Prompts in the batch.", lambda: gate.running),
            ("batch_limit", "The most that the latency target allows.", lambda: gate.size.limit),
        ):
            Gauge(name, text, **own).set_function(read)

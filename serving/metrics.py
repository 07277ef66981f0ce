"""The Prometheus series of one process, whichever roles it runs."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

PREFIX = "glm_jax:"
SERIES = {
    "num_running_reqs": "Requests in progress.",
    "num_queue_reqs": "Requests waiting for pages or a seat.",
    "num_requests_total": "Requests received.",
    "num_aborted_requests_total": "Requests that failed or were cancelled.",
    "num_retracted_requests_total": "Preemptions.",
    "prompt_tokens_total": "Prompt tokens, cached or not.",
    "cached_tokens_total": "Prompt tokens found in the cache.",
    "generation_tokens_total": "Tokens generated.",
    "cache_hit_rate": "Cached tokens over prompt tokens, since the start.",
    "token_usage": "The share of the device pool that is in use.",
    "kv_pages_in_use": "Device pages held by requests, copies or quarantine.",
    "kv_host_pages_in_use": "Host pages held by loads or write-backs.",
    "kv_bytes_per_device": "The largest pool on any one device.",
    "load_back_tokens_total": "Tokens loaded from the host tier.",
    "kv_transfer_tokens_total": "Tokens whose cache decode received.",
    "stale_writes_dropped_total": "Commits refused for their generation.",
    "compilations_after_ready_total": "Programs compiled after the worker reported ready.",
}
LATENCIES = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "From one token to the next.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
}
BUCKETS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2, 5)]


class Metrics:
    """Each role adds a function that reports its values of `SERIES`; it is called at every scrape."""

    def __init__(self) -> None:
        self.sources: dict[str, Callable[[], Mapping[str, float]]] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.latencies = {
            name: Histogram(PREFIX + name, text, ["role"], registry=self._registry, buckets=BUCKETS)
            for name, text in LATENCIES.items()
        }

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for role, source in self.sources.items():
            for name, value in source().items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families.setdefault(name, kind(PREFIX + name, SERIES[name], labels=["role"])).add_metric([role], value)
        return iter(families.values())

    def render(self) -> bytes:
        return generate_latest(self._registry)

"""Prometheus metrics, under vLLM's names with the prefix `specc:`."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from specc.runtime.engine.engine import Engine

_SECONDS = [mantissa * 10.0**power for power in range(-3, 3) for mantissa in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name, self.registry = engine, name, CollectorRegistry()
        self.first_token, self.between_tokens = (
            Histogram(
                f"specc:{key}_seconds", text, ["model_name"], registry=self.registry, buckets=_SECONDS
            ).labels(name)
            for key, text in (
                ("time_to_first_token", "From a request's arrival to its first token."),
                ("inter_token_latency", "Between the rounds that add to an output."),
            )
        )
        labels = ["model_name", "finished_reason"]
        self._finished = Counter(
            "specc:request_success", "Sequences that ended.", labels, registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def finished(self, reason: str) -> None:
        self._finished.labels(self._name, reason).inc()

    def collect(self) -> Iterator[Metric]:
        engine, state, totals = self._engine, self._engine.state, self._engine.totals
        accepted = dict(totals.by_accepted)  # the engine's thread may add to it
        gauges = {
            "num_requests_running": ("Sequences in the batch.", len(engine.running)),
            "num_requests_waiting": ("Sequences in the queue.", len(engine.waiting)),
            "kv_cache_usage_perc": (
                "The share of pages in use.",
                1 - state.free_positions / state.max_positions,
            ),
        }
        counters = {
            "prompt_tokens": ("Tokens of prompts.", totals.prompt_tokens),
            "generation_tokens": ("Tokens generated.", totals.generated_tokens),
            "prefix_cache_queries": ("Tokens looked up in the prefix cache.", totals.prompt_tokens),
            "prefix_cache_hits": ("Tokens found in the prefix cache.", totals.cached_tokens),
            "num_preemptions": ("Sequences that gave up their pages.", totals.preemptions),
            "spec_decode_num_drafts": ("Verifications that had drafts.", sum(accepted.values())),
            "spec_decode_num_draft_tokens": ("Drafts verified.", totals.drafted),
            "spec_decode_num_accepted_tokens": ("Drafts accepted.", sum(n * x for n, x in accepted.items())),
            "spec_decode_num_table_tokens": (
                "Accepted drafts that came from the draft table.",
                totals.accepted_from_table,
            ),
        }
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for key, (text, value) in values.items():
                family = kind(f"specc:{key}", text, labels=["model_name"])
                family.add_metric([self._name], value)
                yield family
        by_position = CounterMetricFamily(
            "specc:spec_decode_num_accepted_tokens_per_pos",
            "Drafts accepted, by depth.",
            labels=["model_name", "position"],
        )
        for position in range(engine.rounds.max_drafts):
            by_position.add_metric(
                [self._name, str(position)], sum(x for n, x in accepted.items() if n > position)
            )
        yield by_position

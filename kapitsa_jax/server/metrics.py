"""The Prometheus metrics. The engine only counts; its counters are fetched at each scrape."""

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

_PREFIX = "kapitsa_"
# A metric's name, its help, and the field of `Stats` that it shows. With a label, `{}` in the field
# stands for each of the label's values. A name that ends in `_total` is a counter's.
_TIERS = ("tier", ("device", "host", "disk"))
_ALL_TIERS = ("tier", (*_TIERS[1], "remote"))
_STEP_KINDS = ("kind", ("prefill", "decode", "encoder"))
_ENGINE: list[tuple[str, str, str, tuple[str, tuple[str, ...]] | None]] = [
    ("sequences_total", "Sequences given to the engine.", "requests", None),
    ("sequences", "Sequences in the engine now.", "{}", ("state", ("running", "waiting"))),
    ("steps_total", "Steps launched.", "{}_steps", _STEP_KINDS),
    ("mixed_steps_total", "Prefill steps in which replies decoded too.", "mixed_steps", None),
    ("pauses_total", "Sequences paused for lack of memory.", "pauses", None),
    ("suspensions_total", "Sequences that gave up their slot to another.", "suspensions", None),
    ("non_finite_total", "Sequences that failed on non-finite logits.", "non_finite", None),
    ("engine_stalled_seconds", "How long the engine has made no progress.", "stalled", None),
    ("reused_tokens_total", "Prompt tokens that came from the cache.", "reused_{}", _ALL_TIERS),
    ("computed_tokens_total", "Prompt tokens computed.", "tokens_computed", None),
    ("generated_tokens_total", "Tokens generated.", "tokens_generated", None),
    ("replayed_tokens_total", "Generated tokens fed again after a pause.", "tokens_replayed", None),
    ("encoded_images_total", "Images that the vision tower encoded.", "images_encoded", None),
    ("draft_cycles_total", "Times that a sequence had drafts verified.", "draft_cycles", None),
    ("drafted_tokens_total", "Draft tokens verified.", "tokens_drafted", None),
    ("accepted_tokens_total", "Draft tokens accepted.", "drafts_accepted", None),
    ("checkpoints_total", "Snapshots that prefill wrote.", "checkpoints", None),
    ("cache_bytes", "Bytes that a tier holds.", "{}_bytes", _TIERS),
    ("evictions_total", "Checkpoints evicted.", "{}_evictions", _TIERS),
    ("unsaved_evictions_total", "Evictions that outran their copy.", "unsaved_evictions", None),
    ("disk_read_bytes_total", "Bytes read from the disk.", "bytes_read", None),
    ("disk_written_bytes_total", "Bytes written to the disk.", "bytes_written", None),
    ("disk_skipped_writes_total", "Writes that the disk did not take.", "skipped_writes", None),
    ("disk_damaged_files_total", "Files found damaged or missing.", "damaged_files", None),
    ("disk_failed_reads_total", "Failed reads of files that were kept.", "failed_reads", None),
    ("disk_write_budget_bytes", "Bytes that may be written at once.", "disk_budget_bytes", None),
    ("remote_up", "Whether the shared tier answered when last asked.", "remote_up", None),
    ("remote_lookups_total", "Prompts looked for in the shared tier.", "remote_lookups", None),
    ("remote_errors_total", "Failed or late calls to the shared tier.", "remote_errors", None),
    ("remote_read_bytes_total", "Bytes read from the shared tier.", "remote_bytes_read", None),
    ("remote_written_bytes_total", "Bytes sent to the shared tier.", "remote_bytes_written", None),
    ("remote_skipped_writes_total", "Checkpoints left unshared.", "remote_skipped_writes", None),
    ("remote_damaged_objects_total", "Objects found damaged.", "remote_damaged", None),
]
_STEPS = (1, 1.5, 2, 3, 5, 7)


def _buckets(lowest: int, highest: int) -> list[float]:
    """Six to each power of ten."""
    return [float(f"{step}e{power}") for power in range(lowest, highest + 1) for step in _STEPS]


class Metrics(Collector):
    def __init__(self) -> None:
        self._stats: Mapping[str, Any] = {}
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            f"{_PREFIX}requests", "HTTP requests ended.", ["route", "status"], registry=registry
        )
        self.lookups = Counter(
            f"{_PREFIX}lookups",
            "Requests, by why they resumed no deeper.",
            ["reason"],
            registry=registry,
        )
        self.first_token = Histogram(
            f"{_PREFIX}first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_buckets(-3, 1),
            registry=registry,
        )
        self.inter_token = Histogram(
            f"{_PREFIX}inter_token_seconds",
            "From one token of a reply to the next.",
            buckets=_buckets(-3, 0),
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def expose(self, stats: Mapping[str, Any], accept: str) -> tuple[bytes, str]:
        """The body of a scrape, and its content type."""
        self._stats = stats
        encode, content_type = choose_encoder(accept)
        return encode(self._registry), content_type

    def collect(self) -> Iterable[Metric]:
        for name, help, field, label in _ENGINE:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(_PREFIX + name, help, labels=label[:1] if label else ())
            for values in ([value] for value in label[1]) if label else [[]]:
                family.add_metric(values, self._stats[field.format(*values)])
            yield family

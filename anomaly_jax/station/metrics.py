"""The station's figures, for Prometheus."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anomaly_jax.station.alarms import KINDS
from anomaly_jax.station.line import Line
from anomaly_jax.station.parts import DEFECT, GOOD, OUTCOMES, Record
from anomaly_jax.station.video_line import VideoLine
from anomaly_jax.system.extras import import_extra

if TYPE_CHECKING:
    import prometheus_client as prometheus
    from prometheus_client import core
else:
    prometheus = import_extra("prometheus_client", "serve")
    core = import_extra("prometheus_client.core", "serve")

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST
_SCORES = 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2, 4


class Metrics:
    """Listens to the line. The counts come from the store, so they go on after a restart."""

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._scores = prometheus.Histogram(
            "inspection_score",
            "A typical good part scores 1",
            ["class"],
            buckets=_SCORES,
            registry=self._registry,
        )
        self._last = prometheus.Gauge(
            "inspection_last_verdict_timestamp_seconds", "When the last verdict came", registry=self._registry
        )

    def verdict(self, record: Record) -> None:
        self._last.set_to_current_time()
        if record.outcome in (GOOD, DEFECT) and record.score is not None:
            self._scores.labels(record.class_name).observe(record.score)

    def alarm(self, change: dict[str, object]) -> None:
        """The alarms are read when they are asked for."""

    def page(self, line: Line | VideoLine) -> bytes:
        return prometheus.generate_latest(self._registry) + prometheus.generate_latest(_State(line))  # type: ignore[arg-type]


class _State:
    def __init__(self, line: Line | VideoLine) -> None:
        self._line = line

    def collect(self) -> Iterator[core.Metric]:
        line, active = self._line, [alarm["kind"] for alarm in self._line.alarms.active()]
        verdicts = core.CounterMetricFamily("inspection_verdicts", "By outcome", labels=["outcome"])
        for outcome in OUTCOMES:
            verdicts.add_metric([outcome], line.store.counts[outcome])
        alarms = core.GaugeMetricFamily("inspection_alarms", "Those that are active", labels=["kind"])
        for kind in KINDS:
            alarms.add_metric([kind], active.count(kind))
        yield from (verdicts, alarms)
        yield core.GaugeMetricFamily("inspection_waiting_parts", "In the queue", line.waiting)
        yield core.CounterMetricFamily("inspection_skipped_frames", "Of a live source", line.skipped_frames)
        yield core.InfoMetricFamily("inspection_model", "The model in use", {"id": line.model.id})

"""The usual `process_*` metrics, of a supervisor and its workers together."""

import os
from collections.abc import Iterator, Sequence

from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import Metric

_SUMMED = ("process_cpu_seconds", "process_resident_memory_bytes", "process_virtual_memory_bytes")


class Processes:
    def __init__(self, workers: Sequence[int]) -> None:
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        workers = [{each.name: each.samples[0].value for each in _metrics_of(pid)} for pid in self._workers]
        for metric in _metrics_of("self"):
            values = [metric.samples[0].value, *(each.get(metric.name, 0) for each in workers)]
            if metric.name == "process_cpu_seconds":
                # Add the time of workers that have ended, or the counter would decrease.
                values += os.times()[2:4]
            if metric.name in _SUMMED:
                metric.samples[0] = metric.samples[0]._replace(value=round(sum(values), 2))
            elif metric.name == "process_open_fds":
                # The limit on descriptors applies to each process, so report the highest count.
                metric.samples[0] = metric.samples[0]._replace(value=max(values))
            yield metric


def _metrics_of(pid: int | str) -> list[Metric]:
    return list(ProcessCollector(pid=lambda: pid, registry=None).collect())

"""The replicas' health and metrics. They are pushed, since calls wait behind generations."""

import time
from collections.abc import Iterable, Mapping

from prometheus_client import Metric
from prometheus_client.registry import Collector

SECONDS_BETWEEN_REPORTS = 1
_SECONDS_UNTIL_LOST = 10


class ReportBoard:
    """A Ray actor that keeps each replica's latest metrics."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, list[Metric]]] = {}

    def post(self, replica: str, families: list[Metric]) -> None:
        self._reports[replica] = time.monotonic(), families

    def recent(self) -> dict[str, list[Metric]]:
        oldest = time.monotonic() - _SECONDS_UNTIL_LOST
        self._reports = {replica: each for replica, each in self._reports.items() if each[0] > oldest}
        return {replica: families for replica, (_, families) in self._reports.items()}


class ReplicaMetrics(Collector):
    """Every replica's samples, under the label `replica`."""

    def __init__(self, reports: Mapping[str, Iterable[Metric]]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, families in self._reports.items():
            for family in families:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [x._replace(labels=x.labels | {"replica": replica}) for x in family.samples]
        return merged.values()

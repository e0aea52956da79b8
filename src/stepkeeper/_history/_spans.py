"""`run.span`: the user's spans, kept apart from the records that the split of the wall time rests on."""

from stepkeeper.stats import CPU, Series, StepStatsCollector, as_name, canonical_device

from ._ledger import OWN_RECORDS, SPAN_SUFFIX


class UserSpans(StepStatsCollector):
    """Inherits `span` as it is, so the renaming costs only a name's first use. `stats` gets the records."""

    def __init__(self, stats: StepStatsCollector) -> None:
        super().__init__()
        self._stats, self._taken = stats, set(OWN_RECORDS)

    def series(self, name: str, device: str = CPU) -> Series:
        if (text := as_name(name)) in self._taken and canonical_device(device) == CPU:
            name = text + SPAN_SUFFIX
        return self._stats.series(name, device)

    def reserve(self, job: str) -> None:
        self._taken.add(as_name(job))
        self.reroute_spans(self._stats.series(job), self.series(job))  # a decorator may have one already

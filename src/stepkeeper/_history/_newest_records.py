"""The records that go into a rank's file, which is bounded however many names there are."""

from stepkeeper.stats import StepStats, StepStatsCollector
from stepkeeper.stats._messages import RecentRecords, fill
from stepkeeper.stats._series import END, series_lock

MAX_RECORDS = 100_000


def newest_records(stats: StepStatsCollector) -> StepStats:
    """Names have equal shares, and what a rare one leaves goes to the others."""
    rows, room = sorted(stats.summary(), key=lambda row: row.count), MAX_RECORDS
    kept: dict[str, list[RecentRecords]] = {}
    for done, row in enumerate(rows):
        series, share = stats.series(row.name, row.device), max(room // (len(rows) - done), 1)
        with series_lock:
            records, count = series.newest_with_memory(), series.count
        records = records[:, records[END].argsort(kind="stable")[-share:]]
        room -= records.shape[1]
        kept.setdefault(row.device, []).append(RecentRecords(series, records, count - records.shape[1]))
    message = StepStats()
    for device, parts in sorted(kept.items()):
        fill(message.dev_stats.add(device=device), parts, stats._epoch_ns)
    return message

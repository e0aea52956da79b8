import itertools
import json
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepkeeper.stats import StepStats, StepStatsCollector, load, save
from stepkeeper.stats._trace import to_trace

DATA = Path(__file__).parents[1] / "data/tensorflow"
EPOCH = 1_800_000_000 * 10**9


class Slice(NamedTuple):
    device: str
    track: str
    name: str
    start: int
    end: int


def slices(data):
    trace = json.loads(data, parse_float=Decimal)
    events = trace["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    return [
        Slice(
            names[e["pid"], None], names[e["pid"], e["tid"]], e["name"], start, start + int(e["dur"] * 1000)
        )
        for e in events
        if e["ph"] == "X"
        for start in [trace["baseTimeNanoseconds"] + int(e["ts"] * 1000)]
    ]


def message(spans, name="x"):
    nodes = [
        {
            "node_name": name,
            "thread_id": thread,
            "all_start_nanos": EPOCH + start,
            "all_end_rel_nanos": length,
        }
        for thread, start, length in spans
    ]
    return StepStats(dev_stats=[{"device": name, "node_stats": nodes, "thread_names": {1: name}}])


def test_each_device_and_thread_has_a_track_and_only_partial_overlaps_add_one():
    stats = message([(1, 0, 10), (1, 0, 5), (1, 5, 5), (1, 7, 9), (1, 20, 5), (1, 22, 9), (2, 3, 20)], "a")
    stats.MergeFrom(message([(1, 4, 30)], "b"))
    assert [(s.device, s.track, s.start - EPOCH) for s in slices(to_trace(stats))] == [
        ("a", "a", 0),
        ("a", "a", 0),
        ("a", "a", 5),
        ("a", "a (2)", 7),
        ("a", "a", 20),
        ("a", "a (2)", 22),
        ("a", "thread 2", 3),
        ("b", "b", 4),
    ]


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 30), st.integers(0, 20)), max_size=40))
def test_every_span_shows_and_none_partly_overlaps_another_on_its_track(spans):
    found = slices(to_trace(message(spans)))
    assert sorted(spans) == sorted(
        (1 + ("thread" in s.track), s.start - EPOCH, s.end - s.start) for s in found
    )
    for a, b in itertools.permutations(found, 2):
        assert not (a.track == b.track and a.start < b.start < a.end < b.end)


def test_thousands_of_spans_open_at_once_all_show():
    found = slices(to_trace(message([(1, start, 10_000) for start in range(5000)])))
    assert [s.start - EPOCH for s in found] == list(range(5000))
    assert len({s.track for s in found}) == 5000


def test_the_trace_states_dropped_records_errors_and_missed_ticks():
    stats = StepStatsCollector(capacity=2)
    for start in range(0, 1_236_000, 1000):
        stats.series("busy").record(start, start + 500)
    stats.series("x(dropped=9)").record(0, 1, failed=True, missed=3)
    events = json.loads(to_trace(stats.step_stats()))["traceEvents"]
    notices = [(event["name"], event["ts"]) for event in events if event["ph"] == "i"]
    assert notices == [("busy: 1,234 older records were dropped", 1234)]
    details = [event.get("args") for event in events if event["ph"] == "X"]
    assert details == [{"error": True, "missed": 3}, {"older_dropped": 1234}, None]


@given(st.text(min_size=1) | st.sampled_from(["100%", "%d %s %(x)s", '"},{"', "\\"]))
def test_any_name_stays_text(name):
    assert slices(to_trace(message([(1, 0, 1)], name))) == [(name, name, name, EPOCH, EPOCH + 1)]


@pytest.mark.parametrize(("unit", "scale"), [("nanos", 1), ("micros", 1000)])
def test_tensorflows_file_becomes_a_trace_with_or_without_nanos(unit, scale, tmp_path):
    stats, expected = load(DATA / "run_metadata.binpb"), []
    for node in stats.dev_stats[0].node_stats:
        start, length = (getattr(node, f"{field}_{unit}") * scale for field in ("all_start", "all_end_rel"))
        expected.append((node.node_name, start, start + length))
        if unit == "micros":
            node.all_start_nanos = node.all_end_rel_nanos = 0
    save(stats, tmp_path / "trace.json")
    data = (tmp_path / "trace.json").read_bytes()
    assert sorted(found[2:] for found in slices(data)) == sorted(expected)
    assert b'"args":{"label":"_SOURCE = NoOp()"}' in data

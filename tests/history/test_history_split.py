import threading
import time

import pytest
from cli_support import status_of

from stepkeeper import Run, StepStatsCollector, stats
from stepkeeper._history import _journal as journal
from stepkeeper._history._ledger import Ledger
from stepkeeper._loop._context import StepCounters


def parts_and_totals(run):
    status = status_of(run.directory)
    assert sum(status["parts"].values()) == pytest.approx(status["attempts"][0]["wall_secs"])
    return status["parts"], {row.name: row.total_secs for row in run.stats.summary()}


def test_a_span_named_like_a_job_or_like_the_runs_own_records_changes_no_part(tmp_path):
    with Run(tmp_path) as run:

        @run.span("evaluate")
        def evaluate(step):
            with run.span("data"), run.span("checkpoint"):
                time.sleep(0.02)

        evaluate(0)
        run.every(evaluate, steps=2)
        for _ in run.batches(range(4)):
            with run.span("step"):
                time.sleep(0.02)
    parts, total = parts_and_totals(run)
    counts = {row.name: row.count for row in run.stats.summary()}
    assert [counts[name] for name in ("step", "step (span)", "data", "data (span)")] == [4, 4, 4, 3]
    assert counts["evaluate (span)"] == 2
    assert parts["training"] == pytest.approx(total["step"])
    assert parts["waiting for data"] == pytest.approx(total["data"])
    assert 0.04 <= parts["job evaluate"] <= total["evaluate"] - 0.02


def test_a_data_span_in_a_step_is_waiting_for_data_and_not_training(tmp_path):
    with Run(tmp_path) as run:
        for _ in run.steps(4):
            with run.span("data"):
                time.sleep(0.02)
    parts, total = parts_and_totals(run)
    assert parts["waiting for data"] == pytest.approx(total["data (span)"])
    assert parts["training"] == pytest.approx(total["step"] - total["data (span)"], abs=1e-7)


@pytest.mark.parametrize("capacity", [12, 1000])
def test_data_spans_that_are_nested_or_elsewhere_or_dropped_count_rightly(capacity):
    collector = StepStatsCollector(capacity)
    ledger, data = Ledger(collector, StepCounters(), 0), collector.series("data (span)")
    for start in range(1000, 101_000, 1000):
        data.record(start + 150, start + 200)
        data.record(start + 100, start + 400)
        data.record(start + 500, start + 700, thread=1)
        collector.series("step").record(start, start + 800)
        data.record(start + 850, start + 900)
    parts = ledger.split().parts
    assert (parts["waiting for data"], parts["training"]) == pytest.approx((30e-6, 50e-6))


def test_the_time_before_the_first_end_step_is_start_up(tmp_path):
    with Run(progress=False):  # the first in a process counts the time before it as start-up
        pass
    with Run(tmp_path) as run:
        time.sleep(0.3)
        ready = time.monotonic()
        for _ in range(3):
            run.end_step()
        trained = time.monotonic() - ready
    parts, _ = parts_and_totals(run)
    assert parts["start-up"] >= 0.3
    assert parts["training"] <= trained


def test_writing_the_records_holds_up_neither_a_checkpoint_nor_the_ending(tmp_path, monkeypatch):
    writing, may_end, endings = threading.Event(), threading.Event(), []

    def save(*_):
        writing.set()
        may_end.wait()
        endings.append(status_of(tmp_path)["ending"])

    monkeypatch.setattr(journal, "save", save)
    with Run(tmp_path) as run:
        writing.wait()
        list(run.steps(2))
        assert (tmp_path / "checkpoints/step-2").exists()
        may_end.set()
    assert endings[-1]["kind"] == "finished"


def test_the_stored_records_are_the_newest_and_bounded_in_all(tmp_path):
    collector = StepStatsCollector(50)
    for name, count in {"a": 70, "b": 70, "c": 70, "rare": 2}.items():
        for index in range(count):
            collector.series(name).record(1000 * index + 1, 1001 * index + 1)
    stats.save(collector.step_stats_within(32), tmp_path / "r.binpb")
    nodes = stats.load(tmp_path / "r.binpb").dev_stats[0].node_stats
    found = {name: [node for node in nodes if node.node_name == name] for name in ("a", "rare")}
    assert (len(nodes), len(found["rare"])) == (32, 2)
    assert [node.all_end_rel_nanos for node in found["a"]] == list(range(60, 70))
    assert "dropped=60" in found["a"][0].timeline_label

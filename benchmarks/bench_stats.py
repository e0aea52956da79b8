"""The cost of a span, the collector's memory, and the time to build messages and traces."""

import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import finish, interleave, report

from stepkeeper import Coordinator, LooperThread, StepStats, StepStatsCollector, stats

SPANS = 20_000

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ticks() -> Iterator[int]:
    with Coordinator() as coord:
        LooperThread.loop(coord, None, lambda: None)
        for count in (1_000_000, 100_000_000):
            while sum(row.count for row in coord.stats.summary()) < count:
                if coord.wait_for_stop(0.02):
                    return
            yield peak_resident_bytes()


def names() -> Iterator[int]:
    collector, numbers = StepStatsCollector(), itertools.count()
    for count in (100_000, 900_000):
        for number in itertools.islice(numbers, count):
            with collector.span(f"name {number}"):
                pass
        yield peak_resident_bytes()


def threads() -> Iterator[int]:
    # A small leak per thread would hide in the resident size, so this counts allocations.
    coord = Coordinator()
    tracemalloc.start()
    for count in (10_000, 10_000, 40_000):
        for _ in range(count):
            thread = threading.Thread(target=coord.stats.span("work")(lambda: None))
            coord.register_thread(thread)
            thread.start()
            thread.join()
        yield tracemalloc.get_traced_memory()[1]


def readings(workload: Callable[[], Iterator[int]]) -> list[int]:
    return list(workload())


def memory() -> None:
    """Peak memory late in a workload, against early in it. Each runs in a process of its own."""
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        early, late = pool.apply(readings, [ticks])
        report("process after 100 million ticks", late, "after 1 million", early, 1.1, "B")
        early, late = pool.apply(readings, [names])
        report("process after 1 million names", late, "after 100,000", early, 1.1, "B")
        early, full, late = pool.apply(readings, [threads])
        # The ring of records and the table of thread names are both full by 20,000.
        report("allocated over 10,000 short threads", early, "over 20,000", full, None, "B")
        report("allocated over 60,000 short threads", late, "over 20,000", full, 1.1, "B")


def per_block(context: str, **names: object) -> float:
    return timeit.timeit(f"with {context}: pass", globals=names, number=SPANS) / SPANS


def span(folder: Path) -> None:
    import tensorflow as tf
    from lightning.pytorch.profilers import SimpleProfiler

    collector = StepStatsCollector()
    options = tf.profiler.experimental.ProfilerOptions(python_tracer_level=0)

    def tensorflow() -> float:
        with tf.profiler.experimental.Profile(str(folder), options):
            return per_block("Trace('x')", Trace=tf.profiler.experimental.Trace)

    peers = {
        "TensorFlow's recording Trace": tensorflow,
        "Lightning's SimpleProfiler": lambda: per_block("profiler.profile('x')", profiler=SimpleProfiler()),
    }
    ours = {
        "a span": lambda: per_block("stats.span('x')", stats=collector),
        "labelled": lambda: per_block("stats.span('x', 'cuda:0')", stats=collector),
    }
    times = interleave(ours | peers, rounds=41)
    cheaper, dearer = sorted(peers, key=times.__getitem__)
    report("a span", times["a span"], cheaper, times[cheaper], 0.5)
    report("a span", times["a span"], dearer, times[dearer], None)
    report(
        "a span labelled with a GPU that is not in use",
        times["labelled"],
        cheaper,
        times[cheaper],
        None,
    )


def recorded(count: int) -> StepStatsCollector:
    """`count` records of a training loop, in which each step holds three spans."""
    collector = StepStatsCollector(capacity=count)
    start = time.monotonic_ns()
    parts = {"step": (0, 990_123), "data": (51, 99_456), "forward": (100_789, 3e5), "backward": (5e5, 4e5)}
    for name, (offset, length) in parts.items():
        series = collector.series(name)
        for at in range(start + int(offset), start + int(offset) + count // 4 * 1_000_003, 1_000_003):
            series.record(at, at + int(length))
    return collector


def add_one_by_one(rows: list[dict[str, object]]) -> None:
    """The plain way to build the message, given each record's fields ready made."""
    add = StepStats().dev_stats.add().node_stats.add
    for row in rows:
        add(**row)


def timed(function: Callable[[], object]) -> Callable[[], float]:
    return lambda: timeit.timeit(function, number=1)


def trace(folder: Path) -> None:
    from tensorflow.core.framework import step_stats_pb2
    from tensorflow.python.client.timeline import Timeline

    collector = recorded(100_000)
    small, large = collector.step_stats(), recorded(1_000_000).step_stats()
    serialized = small.SerializeToString()
    theirs = step_stats_pb2.StepStats.FromString(serialized)
    nodes = small.dev_stats[0].node_stats
    rows = [{field.name: value for field, value in node.ListFields()} for node in nodes]
    path, their_path = folder / "ours.json", folder / "theirs.json"
    contenders = {
        "small": lambda: stats.save(small, path),
        "timeline": lambda: their_path.write_text(Timeline(theirs).generate_chrome_trace_format()),
        "large": lambda: stats.save(large, folder / "large.json"),
        "build": collector.step_stats,
        "add": lambda: add_one_by_one(rows),
        "parse": lambda: StepStats.FromString(serialized),
    }
    times = interleave({name: timed(function) for name, function in contenders.items()}, rounds=7)
    report("a trace of 100,000 records", times["small"], "TensorFlow's Timeline", times["timeline"], 0.125)
    report("a trace of 1,000,000 records", times["large"], "ten of 100,000", 10 * times["small"], 1.25)
    report("step_stats() of 100,000 records", times["build"], "parsing them", times["parse"], None)
    report("step_stats() of 100,000 records", times["build"], "protobuf's own add()", times["add"], None)


if __name__ == "__main__":
    memory()  # before the peers are imported, which would swell the processes
    with tempfile.TemporaryDirectory() as scratch:
        span(Path(scratch))
        trace(Path(scratch))
    finish()

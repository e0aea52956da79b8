import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from stepkeeper.stats import StepStatsCollector, _span


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(_span, "monotonic_ns", lambda: clock.now)
    return clock


@pytest.fixture
def stats():
    return StepStatsCollector()


@pytest.fixture(params=["a span per use", "one span object"])
def span(request, stats):
    shared = stats.span("x")
    return (lambda: shared) if request.param == "one span object" else (lambda: stats.span("x"))


def durations(stats):
    return [node.all_end_rel_nanos for node in stats.device_step_stats().node_stats]


def test_spans_nest_and_repeat(stats, span, clock):
    for _ in range(2):
        with span():
            clock.now += 100
            with span():
                with span():
                    clock.now += 1
                clock.now += 10
    assert durations(stats) == [111, 11, 1] * 2


def test_tasks_that_overlap_each_get_their_own_time(stats, span, clock):
    async def task(starts, ends):
        while clock.now < starts:
            await asyncio.sleep(0)
        with span():
            while clock.now < ends:
                await asyncio.sleep(0)

    async def main():
        tasks = asyncio.gather(task(1, 4), task(2, 12), task(3, 9), task(5, 20))
        while not tasks.done():
            await asyncio.sleep(0)
            clock.now += 1

    asyncio.run(main())
    assert durations(stats) == [3, 10, 6, 15]


def test_threads_that_overlap_each_get_their_own_time_and_name(stats, span, clock):
    entered, leave = threading.Event(), threading.Event()

    def work():
        with span():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=work, name="loader", daemon=True)
    with span():
        clock.now += 1
        thread.start()
        entered.wait()
        clock.now += 10
    clock.now += 100
    leave.set()
    thread.join()
    del thread
    device = stats.device_step_stats()
    found = [(device.thread_names[node.thread_id], node.all_end_rel_nanos) for node in device.node_stats]
    assert found == [(threading.current_thread().name, 11), ("loader", 110)]


def test_spans_made_ahead_and_ended_out_of_order_do_not_mix(stats, clock):
    with stats.span("x"):
        clock.now += 5
    stacks = [contextlib.ExitStack() for _ in range(3)]
    for stack, span in zip(stacks, [stats.span("x") for _ in stacks], strict=True):
        stack.enter_context(span)
        clock.now += 1
    for index in (1, 0, 2):
        clock.now += 10
        stacks[index].close()
    assert durations(stats) == [5, 23, 12, 31]


def test_the_total_is_exact_through_an_exit_stack(stats, span, clock):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(span())
            clock.now += 10
    assert sorted(durations(stats)) == [10, 20, 30]


@pytest.mark.parametrize(("error", "errors"), [(ValueError, 1), (KeyboardInterrupt, 0), (GeneratorExit, 0)])
def test_an_exception_passes_through_and_counts_if_it_is_an_error(stats, error, errors):
    with pytest.raises(error), stats.span("x"):
        raise error
    assert [(row.count, row.errors) for row in stats.summary()] == [(1, errors)]


def test_a_decorator_times_each_call_and_keeps_the_function(stats, clock):
    @stats.span("x")
    def countdown(n):
        clock.now += 1
        return n and 1 + countdown(n - 1)

    assert (countdown(2), countdown(0), countdown.__name__) == (2, 0, "countdown")
    assert durations(stats) == [3, 2, 1, 1]


def test_a_decorator_covers_awaiting_and_iterating(stats, clock):
    @stats.span("x")
    def generator():
        clock.now += 1
        yield "item"

    @stats.span("x")
    async def echo():
        clock.now += 10
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"

    @stats.span("x")
    async def main():
        items = echo()
        seen = [await anext(items), await items.asend("sent"), await items.athrow(KeyError())]
        await items.aclose()
        return seen + [item async for item in echo()]

    assert list(generator()) == ["item"]
    assert asyncio.run(main()) == ["first", "sent", "caught", "first", None]
    assert durations(stats) == [1, 20, 10, 10]
    assert stats.summary()[0].errors == 0


def test_a_decorator_without_a_name_is_refused(stats):
    with pytest.raises(TypeError, match="takes a name"):
        stats.span(durations)

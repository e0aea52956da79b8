import codecs
import errno
import gc
import io
import json
import math
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from cli_support import command, rows_of, status_of, until
from hypothesis import given
from hypothesis import strategies as st

from stepkeeper import Checkpointer, Run
from stepkeeper._frameworks import Pending
from stepkeeper._history import _metrics as metrics
from stepkeeper._history._metrics_file import MetricsFile, parse_block, read_blocks


def test_values_logged_at_one_step_share_one_line_of_strict_json(tmp_path):
    with Run(tmp_path) as run:
        run.every(lambda step: run.log(val=step * 10), steps=2)
        for step in run.steps(3):
            run.log(loss=-1)
            run.log(loss=[0.5, math.nan, -math.inf][step], **{'a "b"\n\udc80': True, "self": np.int8(3)})
    odd = {'a "b"\n\udc80': 1, "self": 3}
    assert rows_of(tmp_path) == [
        {"step": 0, "loss": 0.5, **odd},
        {"step": 1, "loss": "NaN", **odd},
        {"step": 2, "val": 20, "loss": "-Infinity", **odd},
    ]


@pytest.mark.parametrize("value", ["0.5", None, 1j, np.ones(2), [1.0]], ids=repr)
def test_what_is_no_number_is_refused_at_the_call(tmp_path, value):
    with Run(tmp_path) as run:
        with pytest.raises(TypeError, match="'loss' must be a real number"):
            run.log(fine=1, loss=value)
        with pytest.raises(ValueError, match="'step' is set by the run"):
            run.log(step=3)
        run.log(loss=2)
    assert rows_of(tmp_path) == [{"step": 0, "loss": 2}]


def test_a_tensor_is_copied_and_its_graph_is_let_go(tmp_path):
    torch = pytest.importorskip("torch")
    with Run(tmp_path) as run:
        hidden = torch.ones(3, requires_grad=True) * 2
        loss, total, alive = (hidden * hidden).sum(), np.array(1.5), weakref.ref(hidden)
        run.log(loss=loss, total=total)
        loss.detach().zero_()
        total += 1
        del loss, hidden
        gc.collect()
        assert alive() is None
    assert rows_of(tmp_path) == [{"step": 0, "loss": 12, "total": 1.5}]


def test_a_jax_array_feeds_keep_best_and_outlives_its_buffer(tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    with Run(tmp_path, keep=1, keep_best=("loss", "min")) as run:
        for step in run.steps(3):
            run.log(loss=(loss := jnp.float32([3, 1, 2][step])))
            loss.delete()
    assert [row["loss"] for row in rows_of(tmp_path)] == [3, 1, 2]
    assert Checkpointer(tmp_path / "checkpoints").steps() == [2, 3]


KILLED = """
    import os, sys
    from stepkeeper import Run

    attempt, kill_at = map(int, sys.argv[1:])
    with Run("run", save_every_steps=10) as run:
        run.every(lambda step: run.log(val=step), steps=10)
        for step in run.steps(40):
            run.log(loss=step, attempt=attempt)
            if step == kill_at:
                run._training.saver.wait()
                run._training.recorder.metrics.flush()
                os.kill(os.getpid(), 9)
"""


def test_after_kills_each_step_appears_once_in_the_file_and_in_tensorboard(tmp_path, run_program):
    for attempt, kill_at in enumerate([5, 17, 15, 30, -1]):
        result = run_program(KILLED, attempt, kill_at)
        assert result.returncode == (-9 if kill_at > 0 else 0), result.stderr
        if kill_at == 17:
            assert rows_of(tmp_path / "run")[-1]["step"] == 16
            with (tmp_path / "run/metrics.jsonl").open("a") as file:
                file.write('{"step": 17, "wall_t')
            for path in sorted(tmp_path.glob("run/tensorboard/*"))[-1:]:
                path.write_bytes(path.read_bytes() + b"\x40\0\0")
    attempts = [1] * 10 + [3] * 20 + [4] * 10
    expected = [{"step": step, "loss": step, "attempt": attempts[step]} for step in range(40)] + [
        {"step": 40}
    ]
    for step in range(10, 41, 10):
        expected[step]["val"] = step
    assert rows_of(tmp_path / "run") == expected
    assert not [*tmp_path.glob("run/rewound-*"), *tmp_path.glob("run/earlier-*")]

    pytest.importorskip("tensorboard")
    reader = """
        import sys
        sys.modules["tensorflow"] = None  # slow to import, and not needed
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
        for purge in (True, False):  # the default loader does not
            events = EventAccumulator("run/tensorboard", {"tensors": 0}, purge_orphaned_data=purge).Reload()
            for tag in ("attempt", "val"):
                print([[event.step, event.tensor_proto.float_val[0]] for event in events.Tensors(tag)])
    """
    result = run_program(reader)
    assert result.returncode == 0, result.stderr
    for tag, line in zip(("attempt", "val") * 2, result.stdout.splitlines(), strict=True):
        assert json.loads(line) == [[row["step"], row[tag]] for row in expected if tag in row]


def test_logging_loads_no_tensorflow_and_needs_no_tensorboard(tmp_path, run_program):
    program = """
        import sys
        from stepkeeper import Run
        if sys.argv[1] == "without":
            sys.modules["tensorboard"] = None
        with Run(sys.argv[1]) as run:
            run.log(loss=1e300)
        print("tensorflow" in sys.modules)
    """
    for folder in ("with", "without"):
        result = run_program(program, folder)
        assert (result.stdout, result.stderr) == ("False\n", "")
        assert rows_of(tmp_path / folder) == [{"step": 0, "loss": 1e300}]
    assert not (tmp_path / "without/tensorboard").exists()


def train(folder, total, after=None, **options):
    with Run(folder, **options) as run:
        run.every(lambda step: run.log(val=step), steps=2)
        for step in run.steps(total):
            run.log(loss=step)
        if after:
            run.log(**after)
    return rows_of(folder)


def test_restarting_a_finished_run_keeps_what_was_logged_after_its_loop(tmp_path):
    rows = train(tmp_path, 2, {"test": math.nan})
    assert rows[-1] == {"step": 2, "val": 2, "test": "NaN"}
    before = (tmp_path / "metrics.jsonl").stat().st_mtime_ns
    assert train(tmp_path, 2) == rows
    assert (tmp_path / "metrics.jsonl").stat().st_mtime_ns == before
    assert train(tmp_path, 2, {"more": 1}) == [*rows[:2], rows[2] | {"more": 1}]
    expected = train(tmp_path / "uninterrupted", 5)
    expected[2] |= {"test": "NaN", "more": 1}
    assert train(tmp_path, 5) == expected


def fail_at(folder, total, failing):
    with pytest.raises(ZeroDivisionError), Run(folder) as run:  # noqa: PT012
        for step in run.steps(total):
            run.log(doomed=step)
            step /= step != failing


def test_what_was_logged_after_the_loop_outlives_an_extension_that_fails(tmp_path):
    rows = train(tmp_path, 2, {"test": 0.5})
    fail_at(tmp_path, 9, 4)
    assert train(tmp_path, 3) == [*rows[:2], rows[2] | {"loss": 2}]


@pytest.mark.parametrize("total", [0, 2])
def test_the_row_of_a_first_step_that_failed_goes_although_the_restart_takes_no_step(tmp_path, total):
    rows = train(tmp_path, total, {"test": 0.5})
    fail_at(tmp_path, 9, total)
    assert rows_of(tmp_path)[-1]["doomed"] == total
    assert train(tmp_path, total) == rows


def test_a_folder_of_release_0_1_keeps_what_was_logged_after_its_loop(tmp_path):
    rows = train(tmp_path, 2, {"test": 0.5})
    (tmp_path / "stats/closing-row.json").unlink()
    assert train(tmp_path, 3) == [*rows[:2], rows[2] | {"loss": 2}]


RESAVED = {
    "no last newline": bytes.rstrip,
    "trailing blanks": lambda data: data.replace(b"\n", b" \t\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "CR, and none at the end": lambda data: data.replace(b"\n", b"\r").rstrip(),
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "empty lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
    "compact": lambda data: data.replace(b" ", b""),
    "indented": lambda data: data.replace(b'{"step"', b'  {"step"'),
    "last row retyped": lambda data: data.replace(b'{"step": 4, ', b'{"note": "", "step": 4, '),
}


@pytest.mark.parametrize("after_a_crash", [False, True])
@pytest.mark.parametrize("how", RESAVED)
def test_a_file_that_an_editor_saved_again_reads_like_a_clean_one(tmp_path, how, after_a_crash):
    train(tmp_path, 5)
    fail_at(tmp_path, 9, 7) if after_a_crash else None
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(RESAVED[how](file.read_bytes()))
    assert len([row for block in read_blocks(file) for row in parse_block(block)]) == (
        8 if after_a_crash else 5
    )
    with Run(tmp_path) as run:
        for step in run.steps(7):
            run.log(loss=step)
    rows = [json.loads(line) for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    assert [(row["step"], row["loss"]) for row in rows] == [(step, step) for step in range(7)]
    assert [path.name for path in tmp_path.glob("*.jsonl")] == ["metrics.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_in_an_encoding_that_cannot_be_added_to_is_set_aside_whole(tmp_path, encoding):
    train(tmp_path, 3)
    theirs = (tmp_path / "metrics.jsonl").read_text().encode(encoding)
    (tmp_path / "metrics.jsonl").write_bytes(theirs)
    train(tmp_path, 5)
    assert [path.read_bytes() for path in tmp_path.glob("other-metrics-*.jsonl")] == [theirs]


@pytest.mark.parametrize("crowd", ["grad/layer{}", "train/norm_{}", "{}"])
def test_the_names_that_matter_are_not_lost_in_a_crowd(tmp_path, crowd):
    with Run(tmp_path, keep_best=("train/f1", "max")) as run:
        for step in run.steps(3):
            run.log({crowd.format(index): 1.0 for index in range(300)})
            run.log({"accuracy": 0.9, "train/loss": 0.5, "train/f1": 0.7} if step else {})
    status = status_of(tmp_path)
    assert (list(status["metrics"])[:3], len(status["metrics"])) == (
        ["train/f1", "train/loss", "accuracy"],
        200,
    )
    command("report", tmp_path, "-o", tmp_path / "report.html")
    assert "<figcaption>train/loss<" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("total", [2, 3])
def test_a_rewind_sets_the_later_rows_aside(tmp_path, total):
    train(tmp_path, 6, save_every_steps=2)
    later = (tmp_path / "metrics.jsonl").read_text().splitlines()[2:]
    assert train(tmp_path, total, resume=2) == train(tmp_path / "uninterrupted", total)
    assert (tmp_path / "rewound-metrics-1.jsonl").read_text().splitlines() == later


def test_a_run_whose_checkpoints_were_moved_is_set_aside_and_lost_no_step(tmp_path):
    earlier = train(tmp_path, 6)
    (tmp_path / "checkpoints").rename(tmp_path / "moved")
    assert status_of(tmp_path)["lost_steps"] == 0
    assert train(tmp_path, 3) == earlier[:3]
    assert rows_of(tmp_path / "earlier-run-1") == earlier
    status = status_of(tmp_path)
    assert (status["lost_steps"], [each["last_step"] for each in status["attempts"]]) == (0, [3])


def test_status_has_the_latest_values_and_total_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics.Metrics, "flush", lambda self: None)  # rows are under way at each snapshot
    train(tmp_path, 5)
    with Run(tmp_path) as run:
        list(run.steps(7))
    assert status_of(tmp_path)["metrics"] == {"loss": 4, "val": 4}
    for values in ({"test/accuracy": 0.5}, {}):
        with Run(tmp_path) as run:
            list(run.steps(6))
            run.log(values) if values else None
        status = status_of(tmp_path)
        assert (status["metrics"], status["total_steps"]) == ({"loss": 4, "val": 4, "test/accuracy": 0.5}, 6)


@pytest.mark.parametrize("values", [0.5, {1: 0.5}, "loss"], ids=repr)
def test_values_without_names_are_refused(values):
    with Run() as run, pytest.raises(TypeError, match="log takes names"):
        run.log(values)


def test_the_best_checkpoint_is_marked_and_a_metric_that_never_came_is_named(tmp_path, caplog):
    train(tmp_path / "right", 3, keep_best=("loss", "min"))
    assert "1 (best), 3 (" in command("status", tmp_path / "right").stdout
    assert "never logged" not in caplog.text
    train(tmp_path / "wrong", 3, keep_best=("los", "min"))
    assert (
        "'los', which was never logged, so no best checkpoint was kept logged=['loss', 'val']" in caplog.text
    )


@given(
    st.sets(st.integers(0, 30)), st.integers(0, 31), st.sampled_from([b"", b'{"step": 0, "wal', b"\0\0\n\0"])
)
def test_a_cut_keeps_exactly_the_whole_rows_before_it(tmp_path_factory, steps, cut, tail):
    path = tmp_path_factory.mktemp("cut") / "metrics.jsonl"
    lines = {step: b'{"step": %d, "wall_time": %d}\n' % (step, 10**step) for step in sorted(steps)}
    path.write_bytes(b"".join(lines.values()) + tail)
    MetricsFile(path).cut(cut)
    assert path.read_bytes() == b"".join(line for step, line in lines.items() if step < cut)


def test_a_slow_writer_holds_logging_back_and_loses_nothing(tmp_path, monkeypatch):
    batches, writers, append = [], set(), MetricsFile.append

    def note(self, rows):
        batches.append(len(rows))
        writers.update([threading.current_thread()] if rows[-1]["step"] < 1900 else [])
        append(self, rows)

    monkeypatch.setattr(metrics, "MAX_WAITING", 150)
    monkeypatch.setattr(MetricsFile, "append", note)
    with Run(tmp_path) as run:
        for step in run.steps(2000):
            run.log(loss=step)
    assert max(batches) <= 52
    assert threading.current_thread() not in writers
    assert rows_of(tmp_path) == [{"step": step, "loss": step} for step in range(2000)]


def test_a_disk_that_refuses_metrics_for_a_while_costs_no_row_and_no_checkpoint(
    tmp_path, monkeypatch, caplog
):
    class Full(io.FileIO):
        def write(self, data):
            super().write(data[:20])
            raise OSError(errno.ENOSPC, "No space left on device")

    def refuse(path, mode="r", *args, open=Path.open, **options):
        return (
            Full(path, mode)
            if path.suffix == ".jsonl" and mode == "ab"
            else open(path, mode, *args, **options)
        )

    with Run(tmp_path, save_every_steps=2) as run:
        monkeypatch.setattr(Path, "open", refuse)
        for step in run.steps(6):
            run.log(loss=step)
            if step == 5:
                until((tmp_path / "checkpoints/step-4").exists)
                monkeypatch.undo()
    assert [row["step"] for row in rows_of(tmp_path)] == list(range(6))
    assert caplog.text.count("No space left") == 1


def test_logging_from_other_threads_keeps_the_steps_in_order(tmp_path):
    def chatter():
        while not done.is_set():
            run.log(other=1)

    done = threading.Event()
    with Run(tmp_path, save_every_steps=1000) as run:
        (thread := threading.Thread(target=chatter)).start()
        for step in run.steps(5000):
            run.log(loss=step)
        done.set()
        thread.join()
    rows = rows_of(tmp_path)
    assert [row["step"] for row in rows] == list(range(len(rows)))
    assert [row["loss"] for row in rows[:5000]] == list(range(5000))


def test_another_programs_file_of_the_same_name_is_never_lost(tmp_path):
    theirs = '{"step": 0, "loss": 1.5}\n'
    (tmp_path / "metrics.jsonl").write_text(theirs)
    with Run(tmp_path) as run:
        list(run.steps(2))
    assert (tmp_path / "metrics.jsonl").read_text() == theirs
    assert train(tmp_path, 3) == [{"step": 2, "loss": 2}]
    assert [path.read_text() for path in tmp_path.glob("other-metrics-*.jsonl")] == [theirs]


def test_a_device_that_hangs_or_fails_later_costs_no_checkpoint_and_no_other_value(tmp_path, monkeypatch):
    asked, delivered = threading.Event(), threading.Event()

    class Hung:
        def item(self):
            asked.set()
            delivered.wait()
            raise RuntimeError("the device is lost")

    def commit_late(self, commit=metrics.Metrics.before_commit):
        asked.wait()
        commit(self)

    monkeypatch.setattr(metrics.Metrics, "before_commit", commit_late)
    monkeypatch.setattr(metrics, "capture_scalar", lambda name, value: Pending(value))
    with Run(tmp_path, save_every_steps=2) as run:
        for step in run.steps(3):
            run.log(fine=1.0, loss=Hung() if step == 2 else 0.5)
            if step == 2:
                until((tmp_path / "checkpoints/step-2").exists)
                assert len(rows_of(tmp_path)) == 2
                delivered.set()
    assert rows_of(tmp_path)[2] == {"step": 2, "fine": 1, "loss": "NaN"}


def test_what_a_trainer_logs_before_it_exits_outlives_a_restart(tmp_path):
    with pytest.raises(SystemExit), Run(tmp_path, save_every_steps=1) as run:  # noqa: PT012
        run.end_step()
        run.log(test=0.9)
        raise SystemExit(0)
    with Run(tmp_path):
        pass
    assert rows_of(tmp_path) == [{"step": 1, "test": 0.9}]

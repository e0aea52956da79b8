import fcntl
import os
import pty
import re
import struct
import sys
import termios
import types

import pytest

from stepkeeper import Run
from stepkeeper._history._gauges import Rate
from stepkeeper._run._progress import Lines, Progress
from stepkeeper._run._screen import Screen


def screen_of(output):
    """The lines that a terminal would show."""
    lines, column = [""], 0
    for token in re.findall(r"\x1b\[K|.", output, re.DOTALL):
        if token == "\n":
            lines.append("")
        elif token == "\r":
            column = 0
        elif token == "\x1b[K":
            lines[-1] = lines[-1][:column]
        else:
            lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
            column += 1
    return lines


def on_a_terminal(start_program, source, *args):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = start_program(source, *args, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    output = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            output += terminal.read(4096)
    process.wait()
    return output.decode()


TALKATIVE = """
    import logging, sys
    from stepkeeper import Run

    logging.basicConfig(format="%(message)s")
    streams = sys.stdout, sys.stderr
    with Run("run", {"weight": 0}) as run:
        for step in run.steps(10):
            run.log(**{"loss": step / 4, "\\x1b[2J": 1})
            if step in (2, 7):
                print("two", end=" ", flush=True)
                run._attempt._reporter.show_progress()
                print("parts")
                logging.warning("a log line")
            if step == 4:
                run.request_stop()
    assert (sys.stdout, sys.stderr) == streams and logging.root.handlers[0].stream is sys.stderr
"""


def test_the_bar_stays_below_other_output_and_is_right_after_a_resume(start_program):
    *above, bar, last, _ = screen_of(on_a_terminal(start_program, TALKATIVE))
    assert above == ["two parts", "a log line"]
    assert re.fullmatch(r"step 5/10 \|\S{6} {6}\|.* saved 5  loss=1  \\x1b\[2J=1", bar)
    assert last == "stepkeeper: at step 5, stopped on request; step 5 is saved"

    output = on_a_terminal(start_program, TALKATIVE)
    first, *above, bar, _ = screen_of(output)
    assert re.fullmatch(r"stepkeeper: resumed \S+run at step 5", first)
    assert re.search(r"\rstep (\d+)", output)[1] == "5"
    assert above == ["two parts", "a log line"]
    assert re.match(r"step 10/10 \|\S{12}\|.* saved 10  loss=2.25", bar)


def test_a_log_file_gets_one_line_for_a_stop_and_one_for_a_resume(run_program):
    program = """
        import os, signal
        from stepkeeper import Run
        with Run("run", {"weight": 0}) as run:
            for step in run.steps(5):
                if step == 2:
                    os.kill(os.getpid(), signal.SIGTERM)
    """
    said = re.sub(r"stepkeeper: got SIGTERM.*\n", "", run_program(program).stderr)  # if the machine is slow
    assert said == "stepkeeper: at step 3, stopped by SIGTERM; step 3 is saved\n"
    assert re.fullmatch(r"stepkeeper: resumed \S+ at step 3\n", run_program(program).stderr)


def test_a_plain_line_comes_once_a_minute(capsys):
    lines = Lines(now=0)
    for now in range(150):
        lines.show(Progress(now * 20, 6000, 20.0, 1000, {"loss": 0.123456}), now * 10**9)
    assert capsys.readouterr().err.splitlines() == [
        "stepkeeper: step 1,200/6,000, 20 steps/s, 4 min left, saved 1,000, loss=0.1235",
        "stepkeeper: step 2,400/6,000, 20 steps/s, 3 min left, saved 1,000, loss=0.1235",
    ]


def test_the_rate_is_recent_and_holds_steady_through_a_long_step():
    rate = Rate()
    rates = [rate.note(now, 5000 + now // 100) for now in range(1000)]
    assert rates[:100] == [None] * 100
    assert set(rates[100:]) == {0.01}
    assert [rate.note(1000 + now, 5010 + now * 7) for now in range(60)][-1] == 7
    assert rate.note(1400, 5010 + 59 * 7) < 1


@pytest.mark.parametrize("progress", [True, False])
def test_a_run_without_a_directory_has_progress_and_keeps_no_files(tmp_path, monkeypatch, capsys, progress):
    monkeypatch.chdir(tmp_path)
    with Run(progress=progress) as run:
        for _ in run.steps(3):
            run.log(loss=0.5)
    out, err = capsys.readouterr()
    assert re.search(r"step 3/3 .* loss=0.5", err) if progress else err == ""
    assert out == ""
    assert list(tmp_path.iterdir()) == []


def test_a_line_is_written_in_one_piece_so_that_no_other_rank_erases_half_of_it(monkeypatch):
    writes = []
    terminal = types.SimpleNamespace(write=writes.append, flush=lambda: None, isatty=lambda: True)
    monkeypatch.setattr(sys, "stderr", terminal)
    screen = Screen()
    print("from", "rank", 1, file=sys.stderr)
    print("unfinished", end="", file=sys.stderr)
    screen.close()
    assert writes == ["\r\x1b[Kfrom rank 1\n", "unfinished"]


def test_a_ctrl_c_in_a_long_step_is_answered_before_the_step_ends(start_program):
    program = """
        import signal, time
        from stepkeeper import Run
        with Run("run", {"weight": 0}) as run:
            for step in run.steps(5):
                signal.raise_signal(signal.SIGINT)
                time.sleep(1000)
    """
    assert start_program(program).stderr.readline() == (
        "stepkeeper: got SIGINT: saving and stopping after this step; a second Ctrl-C quits without saving\n"
    )

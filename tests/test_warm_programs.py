"""A program that is forked from a template behaves as one that is started anew."""

import os
import signal
import subprocess

import pytest

both_ways = pytest.mark.parametrize("start", ["warm", pytest.param("cold", marks=pytest.mark.cold)])


@both_ways
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
def test_it_has_its_surroundings_and_a_whole_exit(run_program, tmp_path, start, ending, status):
    source = f"""
        import atexit, os, sys, threading
        is_warm = "numpy" in vars(sys)["modules"]
        print("warm" if is_warm else "cold", __name__, sys.argv[1], os.environ["OWN"], os.getcwd())
        unflushed = open("unflushed", "w")
        unflushed.write("text")
        atexit.register(print, "handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        {ending}
    """
    result = run_program(source, "argument", env=os.environ | {"OWN": "variable"})
    expected = [f"{start} __main__ argument variable {tmp_path}", "thread", "handler"]
    assert (result.returncode, result.stdout.splitlines()) == (status, expected), result.stderr
    assert (tmp_path / "unflushed").read_text() == "text"


@both_ways
def test_it_is_waited_for_and_killed(start_program, start):
    process = start_program("print(input()); input()", stdin=subprocess.PIPE)
    print("typed", file=process.stdin, flush=True)
    assert (process.stdout.readline(), process.poll()) == ("typed\n", None)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL


def test_one_that_forgot_its_seed_draws_other_numbers_each_time(run_program):
    pytest.importorskip("torch")
    source = "import random, numpy, torch; print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    first, second = (run_program(source).stdout.split() for _ in range(2))
    assert [one != other for one, other in zip(first, second, strict=True)] == [True] * 3

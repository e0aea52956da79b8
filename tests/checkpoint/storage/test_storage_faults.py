"""Kills, power cuts, failing disks, locks and forks."""

import errno
import itertools
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import listing, restored_step, save, save_steps, state_at
from memory_support import folder_in_memory

from stepkeeper.checkpoint import Checkpointer, CheckpointError
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._storage import FolderStorage

DISK_CALLS = ("mkdir", "open", "pwrite", "fsync", "rename", "unlink", "rmdir")


def without_suffix(name):
    return re.sub(r"\.[0-9a-f]{32}$", "", name)


@pytest.fixture(autouse=True)
def programs_can_import_the_support(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


# Does one save again and again, each time in a fresh copy of the folder, and killed one call later.
KILLED_AT_EACH_CALL = f"""
    import itertools, os, shutil, signal, sys
    from checkpoint_support import save_steps

    def fatal(function, calls, last):
        def call(*args, **kwargs):
            if next(calls) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)
        return call

    save_steps("warm", 0)
    for last in itertools.count():
        folder = shutil.copytree("start", f"killed/{{last}}")
        if not os.fork():
            calls = itertools.count()
            for name in {DISK_CALLS}:
                setattr(os, name, fatal(getattr(os, name), calls, last))
            save_steps(folder, int(sys.argv[1]), keep=1)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            sys.exit(status)
"""


@pytest.mark.parametrize(
    ("step", "stages"),
    [(2, {".partial-step-2", ".deleting-step-1"}), (1, {".partial-step-1", ".replaced-step-1"})],
    ids=["a write and a deletion", "a replacement"],
)
def test_a_kill_at_any_stage_loses_nothing_and_the_next_writer_tidies_up(step, stages, tmp_path, run_program):
    save_steps(tmp_path / "start", 1)
    (tmp_path / "start/step-1/notes.txt").write_text("mine")
    result = run_program(KILLED_AT_EACH_CALL, step)
    assert result.returncode == 0, result.stderr
    seen, newest = set(), []
    for folder in sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name)):
        seen.update(map(without_suffix, listing(folder)))
        newest.append(restored_step(Checkpointer(folder)))
        Reader(FolderStorage(folder).committed()[newest[-1]]).verify()
        save_steps(folder, 3, keep=1)
        assert listing(folder) == ["step-1", "step-3"]
        assert listing(folder / "step-1") == ["notes.txt"]
    assert stages <= seen
    assert (newest[0], newest[-1], sorted(newest)) == (1, step, newest)


@pytest.mark.parametrize("step", [1, 2])
def test_an_error_at_any_stage_costs_no_checkpoint_and_leaves_no_orphan(step, tmp_path, monkeypatch):
    def failing(function, calls, last):
        def call(*args, **kwargs):
            if next(calls) == last:
                raise OSError(errno.EIO, "bad disk")
            return function(*args, **kwargs)

        return call

    for last in itertools.count():
        folder, calls = tmp_path / str(last), itertools.count()
        with Checkpointer(folder, keep=1) as checkpointer:
            checkpointer.save(1, state_at(0))
            checkpointer.wait()
            with monkeypatch.context() as patch:
                for name in DISK_CALLS:
                    patch.setattr(os, name, failing(getattr(os, name), calls, last))
                checkpointer.save(step, state_at(step))
                checkpointer.wait()
            assert restored_step(checkpointer) == step
            checkpointer.save(3, state_at(3))
        assert listing(folder) == ["step-3"]
        if next(calls) <= last:
            break
    assert last > 17


def test_each_change_is_durable_before_anything_depends_on_it(tmp_path, monkeypatch):
    """A power cut keeps only what was synced, so this order is what makes a checkpoint whole or absent."""
    events = []

    def record(name, describe):
        function = getattr(os, name)

        def call(first, *rest, **options):
            what = describe(first)
            result = function(first, *rest, **options)
            events.append((name, what))
            return result

        monkeypatch.setattr(os, name, call)

    save_steps(tmp_path, 1)
    record("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    record("rename", lambda path: without_suffix(Path(path).name))
    record("unlink", lambda path: without_suffix(Path(path).parent.name))
    save_steps(tmp_path, 2, keep=1)
    commit = events.index(("rename", ".partial-step-2"))
    written = [tmp_path / "step-2", *(tmp_path / "step-2").iterdir()]
    assert {("fsync", path.stat().st_ino) for path in written} <= set(events[:commit])
    sync_directory = "fsync", tmp_path.stat().st_ino
    then = [sync_directory, ("rename", "step-1"), sync_directory, ("unlink", ".deleting-step-1")]
    assert events[commit + 1 : commit + 5] == then


@pytest.fixture
def scratch_in_memory(monkeypatch):
    """A kill loses nothing that the disk has yet to get, so waiting for the disk would show no more."""
    with folder_in_memory() as folder:
        monkeypatch.setenv("TMPDIR", str(folder))
        yield


def test_a_run_survives_random_kills(run_program):
    result = run_program((Path(__file__).parents[2] / "stress" / "stress_kills.py").read_text(), "--runs", 25)
    assert result.returncode == 0, result.stdout + result.stderr


def test_nothing_that_matters_is_lost_to_restarts_divergence_errors_and_kills(run_program, scratch_in_memory):
    result = run_program(
        (Path(__file__).parents[2] / "stress" / "stress_keeping.py").read_text(), "--lives", 12
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_full_disk_keeps_the_last_checkpoint_and_gets_its_space_back(small_disk, impatient):
    save_steps(small_disk, 1, keep=1)
    with pytest.raises(OSError, match=r"(?s)No space left.*Writing step 2"):
        save(small_disk, {"w": np.ones(1 << 20)}, step=2)
    assert listing(small_disk) == ["step-1"]
    assert restored_step(Checkpointer(small_disk)) == 1
    save(small_disk, {"w": np.ones(1 << 16)}, step=2)


def test_a_failed_write_that_nobody_waits_for_is_printed_at_exit(tmp_path, run_program):
    save_steps(tmp_path / "run", 1)
    result = run_program("""
        import resource, numpy as np
        from stepkeeper.checkpoint import Checkpointer, _retry
        _retry.WAITING_PATIENCE_SECS = 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        Checkpointer("run", keep=1).save(2, {"w": np.ones(100_000)})
    """)
    assert result.returncode == 1
    assert "OSError: [Errno 27] File too large\nWriting step 2" in result.stderr
    assert listing(tmp_path / "run") == ["step-1"]


def test_a_folder_that_cannot_be_written_is_refused_at_once_and_can_still_be_read(run_program):
    result = run_program("""
        import os, tempfile
        from checkpoint_support import Checkpointer, restored_step, save_steps, state_at

        with tempfile.TemporaryDirectory() as folder:
            save_steps(folder, 1)
            restored_step(Checkpointer(folder))
            os.chmod(f"{folder}/.lock", 0o666)
            os.chmod(folder, 0o555)
            user = os.geteuid()
            os.seteuid(user or 65534)  # permissions do not bind root
            for path in (folder, f"{folder}/below"):
                try:
                    Checkpointer(path).save(2, state_at(2))
                except PermissionError as error:
                    print(error.__notes__ == [f"Checkpoints cannot be written to {path!r}."])
            print(restored_step(Checkpointer(folder)))
            os.seteuid(user)
    """)
    assert result.stdout.split() == ["True", "True", "1"], result.stderr


def test_a_program_that_ends_still_finishes_its_saves(tmp_path, run_program):
    result = run_program("""
        import atexit
        from checkpoint_support import Checkpointer, state_at
        checkpointer = Checkpointer("run")
        checkpointer.save(1, state_at(1))
        atexit.register(checkpointer.save, 2, state_at(2))
    """)
    assert (result.stderr, listing(tmp_path / "run")) == ("", ["step-1", "step-2"])


def assert_locked(folder):
    with pytest.raises(CheckpointError, match="another run is writing"):
        save_steps(folder, 9)


def test_a_second_writer_is_refused_until_the_first_closes(tmp_path):
    with Checkpointer(tmp_path) as first:
        first.save(1, state_at(1))
        first.wait()
        assert_locked(tmp_path)
        assert_locked(tmp_path)  # the refused one did not drop the lock
        assert restored_step(Checkpointer(tmp_path)) == 1
    save_steps(tmp_path, 2)


def test_a_forked_child_neither_drops_nor_shares_nor_keeps_the_lock(tmp_path, start_program):
    parent = start_program(
        """
        import os, sys, threading
        from checkpoint_support import Checkpointer, state_at

        checkpointer = Checkpointer("run")
        snapshot, gate = checkpointer._manager.snapshot(1, state_at(1), None), threading.Event()
        checkpointer._manager.write(snapshot._replace(before_commit=gate.wait), checkpointer._note_end)
        if not os.fork():  # in the middle of a write
            with checkpointer:
                try:
                    checkpointer.save(2, state_at(2))
                except RuntimeError as error:
                    print(error)
            sys.exit()
        os.wait()
        gate.set()
        checkpointer.wait()
        if not os.fork():
            print("a worker lives")
        sys.stdin.read()
        """,
        stdin=subprocess.PIPE,
    )
    with parent.stdin:  # closing it ends the worker
        assert "another run is writing" in parent.stdout.readline()
        assert parent.stdout.readline() == "a worker lives\n"
        assert_locked(tmp_path / "run")
        parent.send_signal(signal.SIGKILL)
        parent.wait()
        assert restored_step(Checkpointer(tmp_path / "run")) == 1
        assert (tmp_path / "run/.lock").exists()
        save_steps(tmp_path / "run", 2)

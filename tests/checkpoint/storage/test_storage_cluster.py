"""File systems without `flock` or with a node-local one, NFS, and folders that are deleted under a writer."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import threading
from pathlib import Path

import pytest
from checkpoint_support import contents, listing, restored_step, save_steps, state_at
from cli_support import until_frozen

from stepkeeper import Checkpointer, CheckpointError
from stepkeeper.checkpoint import LocalFiles
from stepkeeper.checkpoint._storage import _lease

# Holds the folder on another node, whose locks this one does not see. Saves a step for each line of input.
OTHER_NODE = """
    import fcntl, socket, sys
    fcntl.flock, socket.gethostname = lambda *args: None, lambda: sys.argv[1]
    from checkpoint_support import Checkpointer, state_at
    from stepkeeper.checkpoint._storage import _lease
    _lease.RENEW_SECS = 0.02

    checkpointer = Checkpointer("run", keep=1)
    for line in sys.stdin:
        try:
            checkpointer.save(int(line), state_at(int(line)))
            checkpointer.wait()
            print("saved")
        except RuntimeError as error:
            print(error)
"""


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["localflock", "noflock", "no lock daemon"])
def without_flock(request, monkeypatch):
    def flock(*_):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture
def start_holder(start_program):
    def start(host):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        holder = start_program(OTHER_NODE, host, stdin=-1, env=environment)
        assert ask_to_save(holder, 1) == "saved\n"
        return holder

    return start


def ask_to_save(holder, step):
    print(step, file=holder.stdin, flush=True)
    return holder.stdout.readline()


def expire_after(monkeypatch, secs):
    monkeypatch.setattr(_lease, "EXPIRY_SECS", secs)
    monkeypatch.setattr(_lease, "LEAST_WATCH_SECS", secs)


def test_a_live_writer_on_another_node_is_named_and_a_killed_one_succeeded(
    tmp_path, without_flock, start_holder, monkeypatch
):
    holder = start_holder("node-a")
    with pytest.raises(CheckpointError, match=rf"another run \(pid {holder.pid} on node-a\) is writing"):
        save_steps(tmp_path / "run", 9)
    assert ask_to_save(holder, 2) == "saved\n"
    holder.kill()
    holder.wait()
    expire_after(monkeypatch, 0.1)
    save_steps(tmp_path / "run", 3)
    assert listing(tmp_path / "run") == ["step-2", "step-3"]


def test_a_holder_that_died_on_this_machine_or_let_go_is_not_waited_for(
    tmp_path, without_flock, start_holder, monkeypatch
):
    expire_after(monkeypatch, 10_000)
    holder = start_holder(os.uname().nodename)
    holder.kill()
    holder.wait()
    save_steps(tmp_path / "run", 1)
    holder = start_holder("node-a")
    holder.communicate()  # it exits without closing its Checkpointer
    save_steps(tmp_path / "run", 2)


def test_a_frozen_writer_that_wakes_commits_and_deletes_nothing(tmp_path, start_holder, monkeypatch):
    holder = start_holder("node-a")
    holder.send_signal(signal.SIGSTOP)
    expire_after(monkeypatch, 0.2)
    until_frozen(holder)
    save_steps(tmp_path / "run", 2)
    before = contents(tmp_path / "run")
    holder.send_signal(signal.SIGCONT)
    assert "taken over by another run" in ask_to_save(holder, 3)
    holder.communicate()
    assert contents(tmp_path / "run") == before


def test_of_many_that_come_at_once_exactly_one_holds_the_lease(tmp_path, without_flock, monkeypatch):
    monkeypatch.setattr(_lease, "RENEW_SECS", 0.02)

    def contend(lease):
        start.wait()
        try:
            lease.acquire()
        except CheckpointError:
            refused.append(lease)

    for _ in range(3):
        leases, refused, start = [_lease.Lease(tmp_path) for _ in range(6)], [], threading.Barrier(6)
        threads = [threading.Thread(target=contend, args=[lease]) for lease in leases]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        (holder,) = (lease for lease in leases if lease.is_owned)
        assert len(refused) == 5
        holder.check()
        holder.release()


@pytest.mark.parametrize("when", ["before the save", "during the write"])
def test_a_writer_whose_folder_was_made_anew_writes_nothing_into_it(tmp_path, when):
    def start_afresh():
        shutil.rmtree(folder)
        save_steps(folder, 1, 2)
        after.update(contents(folder))

    folder, after = tmp_path / "run", {}
    with Checkpointer(folder, keep=1) as old:
        old.save(1, state_at(1))
        snapshot = old._manager.snapshot(5, {"count": 5}, None)
        if when == "before the save":
            start_afresh()
        old._manager.write(
            snapshot._replace(before_commit=start_afresh if when == "during the write" else int),
            old._note_end,
        )
        with pytest.raises(CheckpointError, match="made anew, or taken over"):
            old.wait()
    assert contents(folder) == after


def test_a_folder_that_cannot_be_synced_is_used_but_a_file_that_cannot_is_an_error(
    tmp_path, monkeypatch, impatient
):
    def fsync(descriptor):
        if is_refused(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    is_refused = stat.S_ISDIR
    save_steps(tmp_path / "new", 1, 2, keep=1)
    is_refused = stat.S_ISREG
    with pytest.raises(OSError, match="Invalid argument"):
        save_steps(tmp_path / "new", 3)
    assert listing(tmp_path / "new") == ["step-2"]


def test_a_file_that_nfs_keeps_for_a_reader_is_cleared_away_once_it_is_closed(tmp_path, monkeypatch, caplog):
    def unlink(path, unlink=os.unlink, **options):
        if Path(path).name == "model.safetensors":
            return os.rename(path, Path(path).with_name(".nfs0001"))
        return unlink(path, **options)

    save_steps(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        save_steps(tmp_path, 2, keep=1)
    (kept,) = tmp_path.glob(".deleting-step-1.*/.nfs0001")
    assert (Checkpointer(tmp_path).steps(), caplog.text) == ([2], "")
    kept.unlink()
    save_steps(tmp_path, 3, keep=1)
    assert listing(tmp_path) == ["step-3"]


@pytest.mark.parametrize("call", ["rename", "unlink", "rmdir"])
def test_a_checkpoint_that_cannot_be_deleted_fails_no_save(tmp_path, monkeypatch, caplog, impatient, call):
    def refuse(path, *args, function=getattr(os, call), **options):  # noqa: B008
        if "step-" in str(path) and ".partial" not in str(path):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return function(path, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        save_steps(tmp_path, 1, 2, 3, keep=1)
        assert caplog.text.count("could not tidy") == 1
        save_steps(tmp_path, 4, keep=1)
    assert restored_step(Checkpointer(tmp_path)) == 4
    save_steps(tmp_path, 5, keep=1)
    assert listing(tmp_path) == ["step-5"]


@pytest.mark.parametrize("mishap", [os.unlink, lambda path: os.truncate(path, 10)], ids=["missing", "short"])
def test_a_part_that_did_not_arrive_is_written_again_under_a_new_name(tmp_path, monkeypatch, mishap):
    folders = []

    def write_files(staging, contents, write_files=LocalFiles.write):
        checksums = write_files(staging, contents)
        folders.append(staging.path)
        if len(folders) == 1:
            mishap(staging.path / next(iter(contents)))
        return checksums

    monkeypatch.setattr(LocalFiles, "write", write_files)
    save_steps(tmp_path, 1, 1)
    assert (restored_step(Checkpointer(tmp_path)), listing(tmp_path)) == (1, ["step-1"])
    assert len(set(folders)) == 3


def test_a_mount_that_is_away_for_a_moment_fails_no_save(tmp_path, caplog):
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state_at(1))
        checkpointer.wait()
        (tmp_path / "run").rename(tmp_path / "away")
        checkpointer.save(2, state_at(2))
        while "trying again" not in caplog.text:
            assert not checkpointer._manager.written.wait(0.01)
        (tmp_path / "away").rename(tmp_path / "run")
    assert listing(tmp_path / "run") == ["step-1", "step-2"]


def test_a_quota_that_a_killed_write_has_filled_does_not_lock_the_next_writer_out(tmp_path, monkeypatch):
    def refuse(path, flags, *args, open=os.open, **options):
        if flags & os.O_CREAT and not os.path.exists(path) and partial.exists():
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return open(path, flags, *args, **options)

    save_steps(tmp_path, 1)
    (partial := tmp_path / ".partial-step-2").mkdir()
    monkeypatch.setattr(os, "open", refuse)
    save_steps(tmp_path, 2)
    assert listing(tmp_path) == ["step-1", "step-2"]


def test_a_replaced_checkpoint_that_cannot_be_deleted_does_not_block_its_step(
    tmp_path, monkeypatch, impatient
):
    def refuse(path, target, rename=os.rename):
        if ".replaced" in str(path):
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", refuse)
        save_steps(tmp_path, 1, 1, 1)
    save_steps(tmp_path, 2)
    assert listing(tmp_path) == ["step-1", "step-2"]

"""The ways of saving that bench_gpu.py compares, behind one interface."""

import shutil

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from stepkeeper.checkpoint import Checkpointer


class Saver:
    def __init__(self, training, folder):
        self.training, self.folder = training, folder
        folder.mkdir()

    def before_update(self):
        """Called before the optimizer changes the state."""

    def is_busy(self):
        return False

    def tidy(self):
        """Outside the timing: raise what went wrong, and free the disk."""
        for path in self.folder.glob("step-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def close(self):
        pass


class Ours(Saver):
    def __init__(self, training, folder):
        super().__init__(training, folder)
        self._checkpointer = Checkpointer(folder)
        self.close = self._checkpointer.close

    def save(self, step):
        self._checkpointer.save(step, self.training.state)

    def is_busy(self):
        return not self._checkpointer._manager.written.is_set

    def tidy(self):
        self._checkpointer.wait()
        super().tidy()


class TorchSave(Saver):
    def save(self, step):
        torch.save(self.training.state_dict(), self.folder / f"step-{step}")


class AsyncSave(Saver):
    """Pinned buffers and the plan are reused. With `overlap`, staging runs beside forward and backward."""

    def __init__(self, training, folder, *, process, overlap, threads):
        super().__init__(training, folder)
        self._kind = AsyncCheckpointerType.PROCESS if process else AsyncCheckpointerType.THREAD
        self._threads = threads
        if overlap or process:
            self._stager = DefaultStager(StagingOptions(use_shared_memory=process, use_async_staging=overlap))
            # torch 2.11 drops its buffers after each save and fails at the next; later versions do not.
            buffers = self._stager._state_dict_stager
            self.close, buffers.close = buffers.close, lambda: None
        else:
            self._stager = BlockingAsyncStager(cache_staged_state_dict=True)
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self._staged = self._written = None

    def save(self, step):
        response = dcp.async_save(
            self.training.state_dict(),
            storage_writer=dcp.FileSystemWriter(self.folder / f"step-{step}", thread_count=self._threads),
            planner=self._planner,
            async_checkpointer_type=self._kind,
            async_stager=self._stager,
        )
        self._staged = getattr(response, "staging_completion", None)
        self._written = getattr(response, "upload_completion", response)

    def before_update(self):
        if self._staged:
            self._staged.result()
            self._staged = None

    def is_busy(self):
        return not self._written.done()

    def tidy(self):
        self._written.result()
        super().tidy()

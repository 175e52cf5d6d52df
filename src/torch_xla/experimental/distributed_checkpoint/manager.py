"""Keeps a folder of checkpoints, of which a kill at any moment leaves the finished ones whole."""

import collections
import copy
import dataclasses
import os
import pickle
import signal
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from types import FrameType
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.stateful import Stateful

from torch_xla import _nested
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner

_METADATA = ".manager_metadata"


@dataclasses.dataclass
class _CheckpointMetadata:
    """Its name and fields are those that PyTorch/XLA pickles."""

    step: int
    ts: datetime


class CheckpointManager:
    """Step N goes in `path/N`, and counts once that has its metadata, which is written last."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if min(save_interval, max_pending_async, num_of_threads, (max_to_keep or 0) + 1) < 1:
            raise AssertionError(
                "CheckpointManager: expected a positive save_interval, max_pending_async and "
                f"num_of_threads, and a max_to_keep of 0 or more, got {save_interval}, "
                f"{max_pending_async}, {num_of_threads} and {max_to_keep}"
            )
        self.base_path, self.save_interval = os.fspath(path).rstrip("/"), save_interval
        self.max_to_keep, self.chkpt_on_preemption = max_to_keep, chkpt_on_preemption
        self._files = fsspec.url_to_fs(self.base_path)[0]
        self._most_pending, self._threads = max_pending_async, num_of_threads
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._saver = ThreadPoolExecutor(1, "xla checkpoints")
        self._group = self._preemption_group = None
        if dist.is_initialized() and dist.get_world_size(process_group) > 1:
            # Groups of their own, since the saver's collectives would fall among the loop's.
            members = dist.get_process_group_ranks(process_group)
            self._group, self._preemption_group = (
                dist.new_group(members, backend="gloo", use_local_synchronization=True)
                for _ in range(2)
            )
        self._was_signalled = False
        self._preempted_step: int | None = None
        if chkpt_on_preemption and threading.current_thread() is threading.main_thread():
            _catch_sigterm(weakref.ref(self))

    def all_steps(self) -> list[int]:
        return sorted({metadata.step for metadata, _ in self._finished()})

    def reached_preemption(self, step: int) -> bool:
        """True at one step, the same on every rank, after any of them has got SIGTERM."""
        if self._preempted_step is None and self.chkpt_on_preemption:
            signalled = torch.tensor(int(self._was_signalled), device="cpu")
            if self._preemption_group is not None:
                dist.all_reduce(signalled, group=self._preemption_group)
            self._preempted_step = step if signalled else None
        return step == self._preempted_step

    def should_save(self, step: int) -> bool:
        return self.reached_preemption(step) or step % self.save_interval == 0

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        if saves := self.should_save(step) or force:
            self.join()
            self._write(step, state_dict)
        return saves

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Copies the state to the host. A failure is raised by a later save, or by `join`."""
        if saves := self.should_save(step) or force:
            self._wait_until_pending(self._most_pending - 1)
            self._pending.append(self._saver.submit(self._write, step, _snapshot(state_dict)))
        return saves

    def join(self) -> None:
        self._wait_until_pending(0)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """In place. Give an optimizer its part afterwards, with `load_state_dict`."""
        self.join()
        folders = {metadata.step: folder for metadata, folder in self._finished()}
        if step not in folders:
            raise AssertionError(f"restore: expected a step in {sorted(folders)}, got {step}")
        dcp.load(
            state_dict,
            storage_reader=FsspecReader(folders[step]),
            planner=SPMDLoadPlanner(),
            process_group=self._group,
            no_dist=self._group is None,
        )

    def _wait_until_pending(self, count: int) -> None:
        while len(self._pending) > count:
            self._pending.popleft().result()

    def _finished(self) -> list[tuple[_CheckpointMetadata, str]]:
        """With their folders, the oldest first."""
        if not self._files.exists(self.base_path):
            return []
        names = (
            entry.rstrip("/").rpartition("/")[2]
            for entry in self._files.ls(self.base_path, detail=False)
        )
        folders = (f"{self.base_path}/{name}" for name in names)
        # The pickle is this class's own, like the one in each checkpoint's `.metadata`.
        found = [
            (pickle.loads(self._files.cat_file(f"{folder}/{_METADATA}")), folder)
            for folder in folders
            if self._files.isfile(f"{folder}/{_METADATA}")
        ]
        return sorted(found, key=lambda each: each[0].ts.timestamp())

    def _write(self, step: int, state_dict: dict[str, Any]) -> None:
        is_first_rank = self._group is None or self._group.rank() == 0
        folder = final = f"{self.base_path}/{step}"
        while self._files.isfile(f"{folder}/{_METADATA}"):  # The old one stays until this is whole.
            folder += ".new"
        if is_first_rank and self._files.exists(folder):
            self._remove(folder)
        self._barrier()
        dcp.save(
            state_dict,
            storage_writer=FsspecWriter(folder, thread_count=self._threads),
            planner=SPMDSavePlanner(),
            process_group=self._group,
            no_dist=self._group is None,
        )
        if is_first_rank:
            self._commit(step, folder, final)
        self._barrier()

    def _commit(self, step: int, folder: str, final: str) -> None:
        draft = f"{folder}/{_METADATA}.tmp"
        self._files.pipe_file(draft, pickle.dumps(_CheckpointMetadata(step, datetime.now(UTC))))
        self._files.mv(draft, f"{folder}/{_METADATA}")
        others = [each for each in self._finished() if each[1] != folder]
        kept = [other for metadata, other in others if metadata.step != step]
        if self.max_to_keep:
            kept = kept[::-1][: self.max_to_keep - 1]
        for _, other in others:
            if other not in kept:
                self._remove(other)
        if folder != final:
            self._files.mv(folder, final, recursive=True)

    def _remove(self, folder: str) -> None:
        if self._files.exists(metadata := f"{folder}/{_METADATA}"):
            self._files.rm(metadata)
        self._files.rm(folder, recursive=True)

    def _barrier(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)


def _snapshot(state_dict: dict[str, Any]) -> Any:
    """A copy on the host that training does not change."""
    state = {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state_dict.items()}
    copies: dict[int, Any] = {}
    _nested.rewrite(
        state, torch.is_tensor, lambda t: copies.setdefault(id(t), t.detach().to("cpu", copy=True))
    )
    return copy.deepcopy(state, copies)


def _catch_sigterm(manager: "weakref.ref[CheckpointManager]") -> None:
    """Once the manager has gone, the signal does what it did before."""
    before = signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: FrameType | None) -> None:
        if (alive := manager()) is not None:
            alive._was_signalled = True
        if callable(before):
            before(number, frame)
        elif alive is None:
            signal.signal(number, before or signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, note)

"""Running a save on a background thread, and reporting its outcome to all ranks."""

from __future__ import annotations

import threading

from distctx._internal import frames
from distctx._internal.clock import Clock
from distctx._internal.patches import ExitHooks
from distctx.checkpoint import files
from distctx.checkpoint.candidates import describe_nan
from distctx.checkpoint.preemption import SaveInterval
from distctx.checkpoint.save import Job, Receipt, Save
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.collectives.objects import gather_objects
from distctx.errors import CheckpointError
from distctx.health import output

_WAIT = "checkpoints.wait()"
_POLL = 0.02
_LONGEST_POLL = 1.0


class BackgroundSave(threading.Thread):
    """The thread that writes one rank's snapshot. On the writer rank it also commits.

    Attributes:
        save: The save that the thread carries out.
        receipts: By rank, this rank's own receipt, and on the writer also those that have arrived
            as files.
        gathered: On the writer, every rank's receipt in rank order, once `finish` has
            gathered them.
        written: Set when this rank's own files are written, or writing them has failed.
        ended: Set when the thread has nothing more to do.
        error: The exception that ended the thread, if any.
        nan: After a commit, the manifest's `nan`.
    """

    def __init__(self, save: Save) -> None:
        super().__init__(name="distctx-save", daemon=True)
        self.save = save
        self.receipts: dict[int, Receipt] = {}
        self.written, self.ended = threading.Event(), threading.Event()
        self.error: Exception | None = None
        self.nan: str | None = None
        self.gathered: list[Receipt] = []
        self._cancelled = threading.Event()
        self._committing = threading.Lock()

    def run(self) -> None:
        """Write this rank's files. On the writer, then wait for all receipts and commit."""
        save = self.save
        try:
            receipt = self.receipts[save.rank] = save.write()
            if save.snapshot.plan and not save.is_writer:
                save.leave_receipt(receipt)
            self.written.set()
            if save.is_writer:
                self._wait_for_receipts()
                with self._committing:
                    self.nan = save.commit(self.receipts, self.check)
        except Exception as error:
            self.error = error
            if not self._cancelled.is_set():  # the error may not be raised for a long time
                output.warn(f"cannot {save.action}: {type(error).__name__}: {error}")
        finally:
            self.written.set()
            self.ended.set()

    def check(self) -> None:
        """Raise `CheckpointError` if the save has been cancelled."""
        if self._cancelled.is_set():
            raise CheckpointError("the save was cancelled")

    def cancel(self) -> None:
        """Keep the save from committing, unless the commit has already begun."""
        self._cancelled.set()
        if self._committing.acquire(timeout=_LONGEST_POLL):
            self._committing.release()

    def _wait_for_receipts(self) -> None:
        save, clock, taken = self.save, Clock(), self.receipts
        while save.snapshot.plan and len(taken) < save.world_size and not self.gathered:
            self._cancelled.wait(min(clock.now() / 10, _LONGEST_POLL))
            self.check()
            save.take_receipts(taken)
        if len(taken) < len(self.gathered):
            save.take_receipts(taken)  # removes the receipt files that have arrived since
            taken.update(enumerate(self.gathered))


class BackgroundSaves:
    """Tracks the background save of a set of ranks, which may have only one at a time.

    Attributes:
        jobs: By directory, the `Job` of these ranks' latest save or restore there.
        intervals: By directory, the record that says when the next save is due.
    """

    def __init__(self, exit_hooks: ExitHooks) -> None:
        self.jobs: dict[str, Job] = {}
        self.intervals: dict[str, SaveInterval] = {}
        self._exit_hooks: ExitHooks | None = exit_hooks
        self._current: tuple[Group, int, BackgroundSave] | None = None

    @property
    def is_writing(self) -> bool:
        """Whether this rank's thread is still writing its files.

        The commit does not count, because it would wait forever for a rank whose write has failed.
        """
        return self._current is not None and not self._current[2].written.is_set()

    def start(self, group: Group, writer: int, save: Save) -> None:
        """Run `save` on a thread. All ranks call this together, after `finish`."""
        if self._exit_hooks:
            self._exit_hooks.on_clean_exit(self.finish)
            self._exit_hooks.on_any_exit(self._wind_down)
            self._exit_hooks = None
        thread = BackgroundSave(save)
        self._current = (group, writer, thread)
        thread.start()

    @collective
    def finish(self) -> None:
        """Wait until any background save is committed. If it failed, raise on every rank."""
        if self._current is None:
            return
        group, writer, thread = self._current
        group.refuse_in_guard(_WAIT)

        def wait_for(event: threading.Event) -> str | None:
            while not event.wait(_POLL):
                group.state.failure.check()
            if thread.error:
                raise thread.error
            return thread.nan

        with files.reporting(thread.save.action):
            try:
                # Check the writes first: the commit would wait forever for one that has failed.
                on_every_rank(group, _WAIT, lambda: wait_for(thread.written))
                if thread.save.snapshot.plan:  # receipt files are lost if the folder is moved
                    own = thread.receipts[group.rank]
                    thread.gathered = gather_objects(Call(group, _WAIT, patient=True), own, writer)
                nan = from_rank(group, writer, _WAIT, lambda: wait_for(thread.ended))
            except Exception as error:
                if group.state.failure.error is None:
                    self._current = None
                    thread.cancel()
                    thread.join()
                    thread.save.abandon(error)
                raise
        self._current = None
        thread.join()
        warn_of_nan(thread.save.step, nan)

    def _wind_down(self) -> None:
        """At the exit of a failed job, give a background save some time to commit.

        The snapshot was taken before the failure, so it is still worth committing.
        """
        if self._current is None:
            return
        (group, _, thread), self._current = self._current, None
        lacks_a_rank = getattr(group.state.failure.error, "kind", None) in ("died", "unresponsive")
        if not (thread.save.snapshot.plan and lacks_a_rank):
            thread.join(min(group.state.timeouts.grace / 2, threading.TIMEOUT_MAX))
        if thread.is_alive():
            thread.cancel()
            thread.join(_LONGEST_POLL)
        if thread.save.is_writer and (thread.save.entry or thread.error or thread.is_alive()):
            output.warn(
                f"the job failed before it could {thread.save.action}. Earlier checkpoints are "
                "unchanged."
            )


def check_on_this_thread(group: Group) -> None:
    """Raise if the calling thread should stop waiting for storage.

    A background save stops when it is cancelled, and any other thread when the job has failed.
    """
    thread = threading.current_thread()
    if isinstance(thread, BackgroundSave):
        thread.check()
    else:
        group.state.failure.check()


def warn_of_nan(step: int, tensor: str | None) -> None:
    """Warn that the checkpoint of `step` is not finite, if `tensor` names such a tensor."""
    if tensor:
        frames.warn(
            f"{describe_nan(step, tensor)}. It will not replace or prune a checkpoint whose "
            "values are finite, and restore() prefers such a checkpoint.",
            RuntimeWarning,
        )

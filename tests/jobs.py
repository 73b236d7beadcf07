"""Real processes with no supervisor, as under srun. They fork from a server that has torch loaded.

Every wait has a deadline, and a job ends its own processes by id.
"""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle
import psutil

from distctx._internal import frames
from distctx.errors import RankFailure
from distctx.runtime.program_end import _report_uncaught
from distctx.supervision import shipping

DEADLINE = int(os.environ.get("DISTCTX_TEST_DEADLINE", 120))
ROOT = Path(__file__).parent.parent
_forks = multiprocessing.get_context("forkserver")
# Starting a process polls all others, and if two threads poll one, the second reads status 255.
_polling = threading.Lock()


class Server(multiprocessing.forkserver.ForkServer):
    """A process that imports `module` when it is first needed, and from which ranks fork."""

    def __init__(self, module):
        super().__init__()
        self.set_forkserver_preload([module, __name__])

    def start(self, process):
        """multiprocessing knows of one server only, so this one takes its place for a moment."""
        connect = self.connect_to_new_process
        with _polling, mock.patch("multiprocessing.forkserver.connect_to_new_process", connect):
            process.start()


library_server = Server("tests.libraries.preloaded")
#: The fixture `with_libraries` replaces this for one test.
default_server = Server("tests.preloaded")


@dataclasses.dataclass
class Outcome:
    value: object = None
    error: BaseException | None = None
    trace: str = ""
    #: When the function ended, on the machine's monotonic clock.
    at: float | None = None
    status: int | None = None
    output: str = ""


def until(condition, what="a condition", deadline=DEADLINE):
    end = time.monotonic() + deadline
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.005)
    return result


def seconds(count):
    """Yields again and again, for that long."""
    end = time.monotonic() + count
    while time.monotonic() < end:
        yield
        time.sleep(0.01)


def announce(event, folder=None):
    """Tell the test and the other ranks that something has happened, and when."""
    path = Path(folder or os.environ["JOB_DIR"], f"event-{event}")
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(repr(time.monotonic()))
    partial.rename(path)


def happened(event, folder=None):
    path = Path(folder or os.environ["JOB_DIR"], f"event-{event}")
    return float(path.read_text()) if path.exists() else None


def wait_for(event, folder=None):
    return until(lambda: happened(event, folder), event)


def my_output():
    return Path(os.environ["JOB_OUTPUT"]).read_text()


@contextlib.contextmanager
def reserved_port():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _main(blob, environ, stem):
    import torch

    os.setpgid(0, 0)
    os.environ.update(environ, JOB_OUTPUT=f"{stem}.out")
    log = os.open(f"{stem}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    outcome = Outcome()
    try:
        outcome.value = shipping.loads(blob)()
    except BaseException as error:
        outcome.error, outcome.trace = error, traceback.format_exc()
    outcome.at = time.monotonic()
    try:
        data = cloudpickle.dumps(outcome)
    except Exception:
        trace = outcome.trace or traceback.format_exc()
        outcome = Outcome(None, RuntimeError(trace), trace, outcome.at)
        data = pickle.dumps(outcome)
    Path(f"{stem}.partial").write_bytes(data)
    os.rename(f"{stem}.partial", f"{stem}.outcome")
    sys.exit(1 if outcome.error else 0)


def status_of(process):
    with _polling:
        return process.exitcode


def has_ended(process):
    return status_of(process) is not None


class Job:
    """Runs `fn()` once for each of `ranks`: a number of ranks, or each process's variables."""

    def __init__(self, fn, ranks, env=None, server=None):
        self._stack, self._server = contextlib.ExitStack(), server or default_server
        self.dir = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.port = self._stack.enter_context(reserved_port())
        self.processes = []
        self._blob = shipping.dumps(fn)
        self.environment = env or {}
        self._env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port, **(env or {})}
        if isinstance(ranks, int):
            ranks = [{"RANK": rank, "WORLD_SIZE": ranks} for rank in range(ranks)]
        for own in ranks:
            self.add(own)

    def add(self, own):
        environ = {k: str(v) for k, v in {**self._env, "JOB_DIR": self.dir, **own}.items()}
        stem = str(self.dir / str(len(self.processes)))
        self.processes.append(_forks.Process(target=_main, args=(self._blob, environ, stem)))
        self._server.start(self.processes[-1])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            until(lambda process=process: has_ended(process), "a killed rank to end")
        self._stack.close()

    def signal(self, number, ranks=None, workers_too=False):
        for rank in range(len(self.processes)) if ranks is None else ranks:
            (os.killpg if workers_too else os.kill)(self.processes[rank].pid, number)

    def wait_for(self, event):
        def seen():
            gone = all(map(has_ended, self.processes))
            at = happened(event, self.dir)
            assert at or not gone, f"ended before {event}: {self.outcomes()}"
            return at

        return until(seen, event)

    def announce(self, event):
        announce(event, self.dir)

    def output(self, rank):
        path = self.dir / f"{rank}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def outcomes(self):
        found = []
        for index, process in enumerate(self.processes):
            path = self.dir / f"{index}.outcome"
            outcome = pickle.loads(path.read_bytes()) if path.exists() else Outcome()
            outcome.status, outcome.output = status_of(process), self.output(index)
            found.append(outcome)
        return found

    def finish(self, but=(), deadline=DEADLINE):
        """Wait for every process, `but` those that are not expected to end."""
        waited = [p for index, p in enumerate(self.processes) if index not in but]
        end = time.monotonic() + deadline
        for process in waited:  # which costs less than polling
            multiprocessing.connection.wait([process.sentinel], end - time.monotonic())
        try:
            until(lambda: all(map(has_ended, waited)), "the job to end", end - time.monotonic())
        except TimeoutError as error:
            raise TimeoutError(f"{error}: {self.outcomes()}") from None
        return self.outcomes()


def in_block(fn, **options):
    def main():
        from distctx import DistributedContext

        with DistributedContext.auto(**options) as ctx:
            return fn(ctx)

    return main


def outcomes_of(main, ranks, env=None, but=(), deadline=DEADLINE, server=None):
    with Job(main, ranks, env, server) as job:
        return job.finish(but, deadline)


def values(outcomes):
    for rank, outcome in enumerate(outcomes):
        assert outcome.status == 0, f"rank {rank}: {outcome.trace}\n{outcome.output}\n{outcomes}"
    return [outcome.value for outcome in outcomes]


def all_raised(kind, outcomes):
    """Whether all ranks met this error together. A slow one may hear of it from a quick one."""
    errors = [outcome.error for outcome in outcomes]
    own = [isinstance(error, kind) for error in errors]
    heard = [isinstance(error, RankFailure) and kind.__name__ in str(error) for error in errors]
    return any(own) and all(map(max, own, heard))


def run(fn, ranks, env=None, **options):
    """`fn(ctx)` on real processes that must all succeed. Returns their results."""
    return values(outcomes_of(in_block(fn, **options), ranks, env))


def alone(fn, env=None):
    """`fn()` in one fresh process with no launcher."""
    return values(outcomes_of(fn, [{}], {"MASTER_ADDR": "", "MASTER_PORT": "", **(env or {})}))[0]


class Command:
    """A program, with its output in one file. Leaving ends it and everything it started."""

    def __init__(self, *words, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self._known = set()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        base = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        self.process = subprocess.Popen(
            list(map(str, words)),
            env={**base, **{k: str(v) for k, v in (env or {}).items()}},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()
        self._log.close()

    def descendants(self):
        """Those still running, of all that have been seen."""
        with contextlib.suppress(psutil.Error):
            if self.process.poll() is None:
                self._known.update(psutil.Process(self.process.pid).children(recursive=True))
        return [p for p in self._known if is_running(p)]

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, text, count=1):
        def seen():
            gone = self.process.poll() is not None
            found = self.output.count(text) >= count
            assert found or not gone, f"ended before {text!r}:\n{self.output}"
            return found

        until(seen, text, 2 * DEADLINE)
        self.descendants()

    def finish(self, deadline=2 * DEADLINE):
        try:
            return self.process.wait(deadline)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"still running:\n{self.output}") from None


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def command(*words, status=0, **options):
    """The output of a program that must end with `status`; None is any failure."""
    with Command(*words, **options) as running:
        ended = running.finish()
        assert ended != 0 if status is None else ended == status, f"{ended}\n{running.output}"
        return running.output


def torchrun(port, *words, python=sys.executable):
    launcher = (python, "-m", "torch.distributed.run")
    return (*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *words)


def environment():
    """Without the cache directories that torch's compiler sets on first use."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("TORCHINDUCTOR", "TRITON"))}


def bytes_read():
    """From files, by this process so far."""
    return psutil.Process().io_counters().read_chars


def assert_nothing_left(before):
    """Compare with an earlier `footprint`. The kernel lists a thread for a moment after a join."""
    until(lambda: footprint()["threads"] <= before["threads"], "threads to end", 20)
    assert {**footprint(), "threads": before["threads"]} == before


def footprint():
    """What a block must leave as it found it."""
    me = psutil.Process()
    return {
        "threads": me.num_threads(),
        "listening": {c.laddr.port for c in me.net_connections() if c.status == "LISTEN"},
        "environ": dict(os.environ),
        # After a failure ours stays, since nothing says whether the error will be caught.
        "hook": None
        if sys.excepthook in (sys.__excepthook__, _report_uncaught)
        else sys.excepthook,
        "signals": {number: signal.getsignal(number) for number in range(1, 32)},
        "wakeup": signal.set_wakeup_fd(-1),
    }


def fail_on_our_warnings():
    """From now on, a warning of distctx's is an error. For a rank's own process."""

    def fail(message, category=UserWarning):
        raise AssertionError(f"a right program was warned: {message}")

    frames.warn = fail

"""Running the user's script in a forked rank, as `python` would run it in a new process."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import attrs

from distctx._internal import parent
from distctx._internal.environment import exported
from distctx._internal.terminal import write_whole_lines
from distctx.errors import UsageError
from distctx.supervision import faults


@attrs.frozen
class Script:
    """A script's path or a module's name, with its command-line arguments."""

    target: str
    is_module: bool
    arguments: Sequence[str]

    def run(self, before: Callable[[], None] = lambda: None) -> int:
        """Run the script in a newly forked rank, and return the exit status.

        Args:
            before: Called just before the script, once the process looks like a fresh one.
        """
        from distctx.runtime.program_end import leave_open_blocks

        _reset_forked_state()
        before()
        sys.argv = [self.target, *self.arguments]
        try:
            with faults.without_late_worker_errors():
                self._execute()
        except BaseException as error:
            if faults.status_of(error):
                # Close open contexts now. If that waited for the program's end, the supervisor
                # would take a rank that is still in its block for one that is done.
                return _fail(leave_open_blocks(error))
        parent.tell("returned")
        return 0

    def _execute(self) -> None:
        """Execute the code. `runpy` would drop `__main__` before exit handlers and threads end."""
        if self.is_module:
            spec = importlib.util.find_spec(self.target)
            if spec and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self.target}.__main__")
            if not (spec and spec.origin and spec.loader and hasattr(spec.loader, "get_code")):
                raise UsageError(f"the package {self.target!r} has no __main__ to run.")
            main, code = importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name)
            main.__name__, sys.argv[0] = "__main__", spec.origin
        else:
            path = Path(self.target).absolute()
            code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
            main = ModuleType("__main__")
            main.__file__ = str(path)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(path))
        # A child that multiprocessing spawns knows the script's classes under the second name.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        exec(code, vars(main))


def from_command_line(words: Sequence[str], is_module: bool, preload: Sequence[str]) -> Script:
    """Check that the script and the preloads exist, and set `sys.path[0]` as `python` would."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("there is nothing to run. Give a script, or -m and a module.")
    target = words[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if is_module and not _exists(target):
        raise UsageError(
            f"there is no module {target!r}. Check its name, and that it is installed."
        )
    if not is_module and not (os.path.isfile(target) and os.access(target, os.R_OK)):
        raise UsageError(f"there is no script {target!r} that can be read. Check its path.")
    for name in preload:
        if not _exists(name):
            raise UsageError(f"--preload {name}: there is no such module.")
    return Script(target, is_module, words[1:])


def import_ahead(modules: Sequence[str]) -> None:
    """Import what every rank needs once, in the supervisor, without starting a GPU or threads."""
    # With this, a library that asks whether there is a GPU does not start CUDA to find out.
    with exported({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}), _without_collections():
        import torch

        from distctx._adapters import c10d_private

        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and a child would hang
        importlib.import_module("distctx.context")
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler
        for name in modules:
            try:
                importlib.import_module(name)
            except Exception as error:
                raise UsageError(f"--preload {name} failed to import: {error!r}.") from error
            # Only a forked child can always tell whether CUDA's driver has been started. Asking
            # here first also raises the usual error if this release of torch cannot be asked.
            if c10d_private.is_in_bad_fork() or _call_in_fork(c10d_private.is_in_bad_fork):
                raise UsageError(
                    f"--preload {name} starts CUDA, and ranks that are forked afterwards could not "
                    "use it. Do not preload that module."
                )


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Keep the garbage collector away from the objects that are created inside this statement.

    Importing torch creates 300,000 lasting objects, and a third of its time would go to
    collections that visit them. Later, each collection in a forked rank would touch, and so copy,
    all of their memory.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
    # Unfreezing costs each rank a slow collection as it exits. But without that, Triton, which
    # CUDA's torch imports, prints a long report of objects that it takes to be leaked.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)


def count_gpus() -> int:
    """Return how many GPUs this process sees, without initializing CUDA in it."""
    from distctx.rendezvous import hardware

    return max(_call_in_fork(lambda: hardware.count_gpus(hardware.gpu_type(None))), 0)


def _call_in_fork(function: Callable[[], int]) -> int:
    """Call `function` in a forked child, and return its result, which must fit an exit status.

    The result is 0 if the function raises, and negative if a signal ends the child.
    """
    if (pid := os.fork()) == 0:
        try:
            os._exit(function())
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _exists(module: str) -> bool:
    """Return whether a module exists, without running the user's packages that contain it."""
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    for name in rest:
        places = spec.submodule_search_locations if spec else None
        spec = importlib.machinery.PathFinder.find_spec(name, places) if places else None
    return spec is not None or module in sys.modules


def _reset_forked_state() -> None:
    """Reseed the generators, and set up threads and output. `random` reseeds itself in a fork."""
    import torch

    torch.default_generator.seed()
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    threads = os.environ["OMP_NUM_THREADS"].partition(",")[0].strip()
    torch.set_num_threads(max(int(threads), 1) if threads.isdecimal() else 1)
    write_whole_lines()


def _fail(error: BaseException) -> int:
    """Report the error to the supervisor, and print it. If the job restarts, this never returns."""
    from distctx.runtime import program_end

    parent.tell("failed", *faults.classify(error))
    is_at_fault = parent.wait_for_permission_to_exit()
    if isinstance(error, SystemExit):
        raise error
    program_end.remove_report_hook()
    program_end.report(error, sys.excepthook, is_at_fault)
    return faults.status_of(error)

"""What must happen when the outermost block ends."""

import contextlib
from collections.abc import Callable
from typing import Any

from distctx._internal.patches import Patches


class ExitHooks:
    """Lets whatever changes a model or the process inside a block undo that at its end."""

    def __init__(self) -> None:
        self._collective: list[Callable[[], object]] = []
        self._local = contextlib.ExitStack()

    def on_clean_exit(self, hook: Callable[[], object]) -> None:
        """Run `hook` on all ranks together, while they can still communicate."""
        self._collective.append(hook)

    def on_any_exit(self, hook: Callable[..., object], *args: Any) -> None:
        """Run `hook(*args)` however the block ends. It must not communicate."""
        self._local.callback(hook, *args)

    def new_patches(self) -> Patches:
        """A record of changes, which is undone however the block ends."""
        patches = Patches()
        self._local.callback(patches.undo)
        return patches

    def hold(self, resource: contextlib.AbstractContextManager[Any]) -> None:
        """Enter `resource` now, and leave it however the block ends."""
        self._local.enter_context(resource)

    def run_collective_hooks(self) -> None:
        """Run what `on_clean_exit` was given, the latest first."""
        while self._collective:
            self._collective.pop()()

    def close(self) -> None:
        """Run the other hooks, the latest first."""
        self._collective.clear()
        self._local.close()

"""What a block's samplers and loaders start from."""

import signal
from collections.abc import Iterable

from distctx._internal.random_state import check_seed


class DataDefaults:
    """The settings that earlier calls on the context leave for later samplers and loaders.

    Attributes:
        warning_signals: What a scheduler may send to the whole job. Loader workers ignore these,
            because their rank needs them to finish its step.
    """

    def __init__(self) -> None:
        self.warning_signals: set[int] = {signal.SIGTERM, signal.SIGUSR1}
        self._seed = 0

    def set_seed(self, seed: int) -> None:
        """Choose the seed of samplers that are given none."""
        self._seed = seed

    def seed_or(self, given: int | None) -> int:
        """`given` if there is one, and else the seed of the last `ctx.seed`."""
        return self._seed if given is None else check_seed(given)

    def add_warning_signals(self, numbers: Iterable[int]) -> None:
        """Have workers that start from now on ignore these signals too."""
        self.warning_signals.update(numbers)

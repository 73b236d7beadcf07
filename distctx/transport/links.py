"""The connections among one set of ranks."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from distctx.transport.exchange import Exchange


@attrs.frozen(eq=False)
class Links:
    """Everything that can carry data among a set of ranks, as one of them holds it.

    Attributes:
        rank: This rank's index among them.
        size: How many they are.
        device: Where device tensors arrive.
        exchange: Carries small messages.
        process_group: Carries tensors. None only while a block is being entered.
        cpu_group: Gives a group for CPU tensors, where `process_group` takes none. Its first
            call connects, so all ranks must make it together.
        lane_group: Gives the process group of a lane above 0, where lanes have their own. Its
            first call for each lane connects too.
    """

    rank: int
    size: int
    device: torch.device
    exchange: Exchange
    process_group: Any
    cpu_group: Callable[[], Any] | None = None
    lane_group: Callable[[int], Any] | None = None

    def group_for(self, on_device: bool) -> Any:
        """The process group that takes device tensors, or CPU tensors."""
        if on_device or self.cpu_group is None:
            return self.process_group
        return self.cpu_group()

"""What an engine and its strategy need of the block that they were made in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch

from distctx._internal.exit_hooks import ExitHooks
from distctx.collectives.group import Group


@attrs.frozen
class Scope:
    """The one internal object that `prepare` hands down, so that nothing reaches into a context.

    Attributes:
        group: The ranks that train together.
        exit_hooks: What is undone when the block ends.
        engines: The rank's `Engines`, which all of its contexts share.
        new_mesh: Makes a `DeviceMesh` from a tensor of the group's ranks and the names of its axes.
        export: Writes a model's weights to a folder. See `distctx.export.collective.export`.
        ranks_on_node: How many ranks of the job share this host's memory.
    """

    group: Group
    exit_hooks: ExitHooks
    engines: Any
    new_mesh: Callable[[torch.Tensor, tuple[str, ...]], Any]
    export: Callable[..., None]
    ranks_on_node: int

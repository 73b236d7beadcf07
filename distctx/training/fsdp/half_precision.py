"""Hooks that keep a model's arithmetic that of autocast, though FSDP gathers in half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distctx._internal.patches import Patches


class HalfPrecisionBlock:
    """Runs a block under autocast if its caller has not, since fp32 inputs would not fit it."""

    def __init__(self, device: torch.device, half: torch.dtype) -> None:
        self._device_type, self._half = device.type, half
        #: The autocast that was entered for the running call, if one was.
        self._entered: torch.autocast | None = None

    def hook(self, module: nn.Module, patches: Patches) -> None:
        """Put the hooks on the block."""
        patches.add_hook(module.register_forward_pre_hook(self._enter))
        patches.add_hook(module.register_forward_hook(self._leave, always_call=True))

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if not torch.is_autocast_enabled(self._device_type):
            self._entered = torch.autocast(self._device_type, self._half)
            self._entered.__enter__()

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._entered is not None:
            entered, self._entered = self._entered, None
            entered.__exit__(None, None, None)


def widen_output(
    dtype: torch.dtype, half: torch.dtype, module: nn.Module, inputs: Any, output: torch.Tensor
) -> torch.Tensor:
    """A forward hook that gives an embedding's output the `dtype` of its shards again.

    Autocast leaves embeddings alone, so all that a transformer adds to them is summed in fp32.
    """
    return output.to(dtype) if output.dtype == half else output

"""What a restore must know of ranks that compute one model together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from distctx._internal import random_state
from distctx._internal.stateful import Stateful
from distctx.collectives.group import Group
from distctx.training.model.replicas import first_copy


@contextlib.contextmanager
def keeping_draws_alike(group: Group, held: Mapping[str, Stateful]) -> Iterator[None]:
    """Have tensor-parallel peers that drew alike before a restore do so after it. Collective.

    They must drop out the same units. But under another mesh, the random states that they get back
    are those of ranks that were no peers, or none at all.
    """
    groups = list(dict.fromkeys(each for kind in held.values() for each in kind.peer_groups))

    def first_peers() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """For each of torch's generators, this rank's state and that of its first peer."""
        own = random_state.capture(group.device) if groups else {}
        states = {name: state for name, state in own.items() if isinstance(state, torch.Tensor)}
        return {k: (s, first_copy(s.to(group.device), groups).cpu()) for k, s in states.items()}

    were_alike = [name for name, pair in first_peers().items() if torch.equal(*pair)]
    yield
    if groups:
        restored = first_peers()
        alike = {name: restored[name][1] for name in were_alike}
        random_state.restore({**random_state.capture(group.device), **alike}, group.device)

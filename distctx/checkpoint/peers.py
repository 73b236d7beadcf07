"""What a save and a restore must know of ranks that hold the same part of a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from distctx._adapters import deepspeed_private, dtensors
from distctx._internal import frames, random_state
from distctx._internal.stateful import Stateful
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.errors import DivergenceWarning
from distctx.training.model.replicas import checksum, first_copy, is_plain
from distctx.training.model.wrappers import plain_name, shared_parameters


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


def warn_of_differences(group: Group, held: Mapping[str, Stateful], step: int) -> None:
    """Say so if the ranks' copies of a parameter differ, since only the leader's is saved."""
    for name, each in held.items():
        if each.model is None or group.size == 1:
            continue
        own = {
            plain_name(each.model, key): int(checksum(p))
            for key, p in shared_parameters(each.model).items()
            if not (dtensors.is_dtensor(p) or deepspeed_private.differs_by_rank(p)) and is_plain(p)
        }
        with Call(group, "comparing the ranks' weights", patient=True) as call:
            agreed = call.exchange(own, lambda a, b: {k: v for k, v in a.items() if b.get(k) == v})
        if key := next((key for key in own if key not in agreed), None):
            frames.warn(
                f"at the save of {name!r} in step {step}, {key} differs between the ranks, and the "
                "checkpoint holds only the leader's.",
                DivergenceWarning,
            )

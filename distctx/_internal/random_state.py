"""Seeding, saving and restoring the random generators of Python, NumPy and torch together."""

import contextlib
import hashlib
import operator
import random
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from distctx.errors import UsageError

_numpy = import_module("numpy") if find_spec("numpy") else None


def check_seed(seed: int) -> int:
    """Return `seed` as an int, or raise `UsageError` if some generator would not accept it."""
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**63:
        raise UsageError(f"seed={seed!r} is not a seed. Pass an integer from 0 to 2**63 - 1.")
    return operator.index(seed)


def derive_seed(*parts: int) -> int:
    """Hash several numbers into one seed, so that different numbers give unrelated seeds."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restore the CPU's generators after the `with` block, whatever it draws or seeds."""
    python, own = random.getstate(), torch.get_rng_state()
    numpy = _numpy and _numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        torch.set_rng_state(own)
        if _numpy:
            _numpy.random.set_state(numpy)


def fingerprint() -> int:
    """Return a seed that depends on the state of the CPU's generators, without advancing them."""
    with preserved():
        draws = [random.getrandbits(60), int(torch.randint(2**60, (), device="cpu"))]
        return derive_seed(*draws, int(_numpy.random.randint(2**31)) if _numpy else 0)


def seed_host(seed: int) -> None:
    """Seed the generators that live on the CPU."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if _numpy:
        _numpy.random.seed(seed % 2**32)


def seed_all(seed: int) -> None:
    """Seed the generators of the CPU and of all GPUs."""
    seed_host(seed)
    torch.manual_seed(seed)


def capture(device: torch.device) -> dict[str, Any]:
    """The state of every generator that a rank on `device` draws from."""
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if _numpy:
        name, keys, *rest = _numpy.random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """The inverse of `capture`."""
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if _numpy and "numpy" in state:
        _numpy.random.set_state(state["numpy"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def seed_rank(seed: int, device: torch.device) -> None:
    """Seed every generator that a rank on `device` draws from, without waiting for the GPU."""
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Run the `with` block under `seed`, and then restore the generators. None changes nothing."""
    if seed is None:
        yield
        return
    before = capture(device)
    seed_rank(seed, device)
    try:
        yield
    finally:
        restore(before, device)

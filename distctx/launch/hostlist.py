"""Slurm's node lists, such as 'gpu[08-10,12],a[1-2]b[3-4]'."""

import itertools
import math
import re

MOST_HOSTS = 100_000

_ENTRY = re.compile(r"(?:[\w.:-]|\[[^\[\]]*\])+", re.ASCII)
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand(text: str) -> list[str]:
    """Every host, in order. Raises ValueError for a malformed list, or one without bound."""
    if stray := _ENTRY.sub("", text).replace(",", "").strip():
        raise ValueError(f"{stray[0]!r} is out of place")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        parts = re.split(r"\[(.*?)\]", entry)
        groups = [[_span(each) for each in group.split(",")] for group in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if len(hosts) + count > MOST_HOSTS:
            raise ValueError(f"it names more than {MOST_HOSTS} hosts")
        choices = [[part] for part in parts]
        choices[1::2] = [
            [str(number).zfill(width) for numbers, width in group for number in numbers]
            for group in groups
        ]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _span(text: str) -> tuple[range, int]:
    found = _RANGE.fullmatch(text.strip())
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
    if not (found and numbers):
        raise ValueError(f"{text!r} is not a rising range of numbers")
    return numbers, len(found[1])

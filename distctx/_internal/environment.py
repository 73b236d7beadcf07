"""Setting environment variables temporarily."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def exported(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables while the `with` block runs. A value of None unsets the variable."""
    before = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(before)


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

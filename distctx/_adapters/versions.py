"""Making sure that a private name still exists before anything relies on it.

A library can remove a private name in any release. Calling a removed name raises an
`AttributeError` from deep inside a training step. Worse, reading it with a default, or assigning to
it, silently does the wrong thing. So each adapter lists the names that it needs, and checks them
when it is first used. That is also why distctx needs no upper bound on torch.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import inspect
import operator
import pkgutil
from collections.abc import Callable

from distctx.errors import UsageError

#: The newest release of each library on which the whole test suite has passed.
NEWEST_TESTED = {
    "torch": "2.16",
    "deepspeed": "0.20.4",
    "datasets": "5.2",
    "transformers": "5.27",
    "webdataset": "1.0",
}


def require(*names: str) -> None:
    """Refuse a library that lacks any of these, each written as "package.module:attribute"."""
    for name in names:
        if not _exists(pkgutil.resolve_name, name):
            raise missing(name.partition(":")[0].partition(".")[0], name.replace(":", "."))


def require_of(library: str, owner: object, *attributes: str) -> None:
    """Refuse `library` if `owner`, one of its objects, lacks any of these attributes.

    An attribute may have dots. One that the library has renamed is written as "new|old".
    """
    for attribute in attributes:
        spellings = attribute.split("|")
        if not any(_exists(operator.attrgetter(each), owner) for each in spellings):
            raise missing(library, f"{type(owner).__name__}.{spellings[0]}")


@functools.cache
def require_in_source(module: str, *names: str) -> None:
    """Refuse a library whose `module` no longer mentions these names.

    This is for an attribute that only some objects get, so that its absence proves nothing.
    One that the library has renamed is written as "new|old".
    """
    library = module.partition(".")[0]
    if not _exists(importlib.import_module, module):
        raise missing(library, module)
    source = inspect.getsource(importlib.import_module(module))
    for name in names:
        if not any(spelling in source for spelling in name.split("|")):
            raise missing(library, f"{name} in {module}")


def missing(library: str, name: str) -> UsageError:
    """The error for a release of `library` that does not have `name`."""
    newest = NEWEST_TESTED[library]
    return UsageError(
        f"distctx relies on {name}, which {library} {importlib.metadata.version(library)} does "
        f"not have. The newest {library} that is known to work is {newest}. Upgrade distctx, or "
        f"run: pip install '{library}=={newest}.*'"
    )


def _exists(look_up: Callable[..., object], key: object) -> bool:
    try:
        look_up(key)
    except (AttributeError, ImportError):
        return False
    return True

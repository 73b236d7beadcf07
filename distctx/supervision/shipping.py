"""Pickling functions, even those of a notebook, for a new process of the same Python."""

import importlib
import io
import marshal
import pickle
import sys
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also records what the main script defines, so that the receiver can add it to `__main__`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        """How to pickle `obj`."""
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which reports need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # torch.backends.cudnn
            names = [name for name, module in list(sys.modules.items()) if module is obj]
            if names:
                return importlib.import_module, (names[0],)
        name = str(getattr(obj, "__qualname__", ""))
        if obj is not None and getattr(sys.modules["__main__"], name, None) is obj:
            self.from_main.append(obj)
        return super().reducer_override(obj)


def dumps(value: Any) -> bytes:
    """Pickle `value`, with any functions and classes that the receiver could not import."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump((value, pickler.from_main))  # the list is full by the time it is reached
    return file.getvalue()


def loads(data: bytes) -> Any:
    """Undo `dumps`. What the sender's script defined is added to `__main__`, for plain pickle."""
    value, from_main = pickle.loads(data)
    vars(sys.modules["__main__"]).update({each.__qualname__: each for each in from_main})
    return value

"""Loading of pickles of NumPy arrays and plain containers without running code from them.

NumPy's own constructors are not exposed: their pickled state can make an array of raw object pointers.
"""

import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.errors import HandfulError


class _PickledDtype:
    """A placeholder for a dtype of numbers or strings. Only the byte order is read from its state."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.dtype = np.dtype(decode_text(code))
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of dtype {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order: Any = decode_text(state[1])
        self.dtype = self.dtype.newbyteorder(byte_order)


class _PickledArray(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        *_, shape, pickled_dtype, is_fortran, content = state
        super().__setstate__((1, shape, pickled_dtype.dtype, is_fortran, content))


def _create_array(*_: Any) -> _PickledArray:
    return _PickledArray(0, np.uint8)


def _read_buffer(content: bytes, pickled_dtype: _PickledDtype, shape: Any, order: Any) -> NDArray[Any]:
    return np.frombuffer(bytes(content), pickled_dtype.dtype).reshape(shape, order=order).view(_PickledArray)


def _read_scalar(pickled_dtype: _PickledDtype, content: bytes) -> Any:
    return np.frombuffer(content, pickled_dtype.dtype).item()


def _encode_latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


_ALLOWED_GLOBALS = {
    "numpy.dtype": _PickledDtype,
    "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
    "numpy.core.multiarray._reconstruct": _create_array,
    "numpy.core.multiarray.scalar": _read_scalar,
    "numpy.core.numeric._frombuffer": _read_buffer,
    "_codecs.encode": _encode_latin1,  # How Python 3 writes bytes in protocol 2.
    "builtins.list": list,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(
                f"it would run {module}.{name}, and only NumPy arrays and plain containers are allowed"
            )
        return _ALLOWED_GLOBALS[key]


def load_pickle(path: Path) -> Any:
    """Return the content of a pickle. Python 2 strings are bytes, except for the keys of a top-level dict."""
    with path.open("rb") as stream:
        try:
            content = _RestrictedUnpickler(stream, encoding="bytes").load()
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise any type.
            raise HandfulError(f"Cannot load the pickle {path}: {error}.") from error
    return (
        {decode_text(key): value for key, value in content.items()} if isinstance(content, dict) else content
    )


def decode_text(text: object) -> str:
    """Return a string of Python 2 or 3 as `str`."""
    return text.decode("latin1") if isinstance(text, bytes) else str(text)

"""`torch.compile` with an eager fallback, and without any change to the caller's compile cache."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from handful._utils.torch_state import suppress_logs
from handful.errors import emit_warnings


def can_compile(device: torch.device) -> bool:
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton") is not None
    return bool(shutil.which(os.environ.get("CXX", "g++"))) and (device.type == "cpu" or has_triton)


class MethodCompiler:
    """Compiles methods on their first call. After one failure, all of them run eagerly."""

    def __init__(self) -> None:
        self.has_failed = False

    def wrap_method(self, method: Any) -> Callable[..., Any]:
        """Return a replacement for the bound `method`."""
        from torch._functorch import config

        compiled_method = None

        def call_method(*arguments: Any) -> Any:
            nonlocal compiled_method
            if self.has_failed:
                return method(*arguments)
            try:
                compiled_method = compiled_method or _compile_method(method)
                # By default the backward graph compiles inside `backward`, which cannot be repeated eagerly.
                with config.patch(force_non_lazy_backward_lowering=True):
                    return compiled_method(*arguments)
            except Exception as error:  # Compiler, linker and cache failures have no common type.
                reason = _summarize_error(error)
            result = method(*arguments)  # An error of the method itself is raised again here.
            self.has_failed = True
            emit_warnings(f"torch.compile failed, so training continues eagerly: {reason}")
            return result

        return call_method


def _compile_method(method: Any) -> Callable[..., Any]:
    # Graphs are cached, and recompilations limited, per code object. A copy shares neither with earlier runs.
    function = method.__func__
    function_copy = FunctionType(
        function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
    )
    with suppress_logs("torch.utils.cpp_extension"):  # Its import reports a missing CUDA runtime on any CPU.
        importlib.import_module("torch.utils.cpp_extension")
    return torch.compile(MethodType(function_copy, method.__self__), dynamic=False)


def _summarize_error(error: Exception) -> str:
    """Return the C++ compiler's first diagnostic, or else the first line of the message."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line[line.index("error: ") :] for line in lines if " error: " in line), lines[0])

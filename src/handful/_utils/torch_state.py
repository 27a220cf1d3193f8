"""Thread-safe, scoped changes of global state: PyTorch's modes, generators, precision and log levels."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")
# Parents come first: a setting inherits its parent's `fp32_precision` until it is assigned one.
_FLOAT32_SETTINGS: tuple[Any, ...] = (
    torch.backends,
    torch.backends.cudnn,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.cuda.matmul,
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
)

_device_lock, _random_state_lock = threading.RLock(), threading.RLock()
_dtype_lock, _float32_lock, _logger_lock = threading.Lock(), threading.Lock(), threading.Lock()
_caller_dtypes: list[torch.dtype] = []  # One for each call in progress; the first is the caller's.
_float32_entry_count = 0
_overridden_settings: list[tuple[Any, str]] = []
_logger_entry_counts: Counter[str] = Counter()
_logger_levels: dict[str, int] = {}


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Run a block with gradients, in float32, and outside any autocast or inference mode of the caller."""
    with ExitStack() as stack:
        stack.enter_context(_use_float32_default())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def lock_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that admits one thread at a time to an accelerator. MPS crashes under two."""
    return nullcontext() if device.type == "cpu" else _device_lock


@contextmanager
def fork_random_state(device: torch.device = _CPU, seed: int | None = None) -> Iterator[None]:
    """Restore the default generators of the CPU and of `device` on exit. With `seed`, seed them on entry.

    Dropout and weight initialisation accept no other generator. Threads enter one at a time, since each
    would otherwise restore the state of another.
    """
    devices = [] if device.type == "cpu" else [device]
    with _random_state_lock, torch.random.fork_rng(devices, device_type=device.type):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if devices:
                seeded_state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(seeded_state, device)
        yield


@contextmanager
def suppress_logs(logger_name: str) -> Iterator[None]:
    """Silence a library's logger and its children. The last thread to exit restores the level."""
    logger = logging.getLogger(logger_name)
    with _logger_lock:
        _logger_entry_counts[logger_name] += 1
        _logger_levels.setdefault(logger_name, logger.level)
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        with _logger_lock:
            _logger_entry_counts[logger_name] -= 1
            if not _logger_entry_counts[logger_name]:
                logger.setLevel(_logger_levels.pop(logger_name))


def derive_seed(seed: int, *keys: int) -> int:
    """Return an independent seed for each combination of `keys`."""
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1)[0])


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Keep float32 convolutions and matrix products from rounding to TF32 or bfloat16.

    The settings are process-wide, so the first thread to enter overrides them and the last restores them.
    """
    global _float32_entry_count
    with _float32_lock:
        _float32_entry_count += 1
        for setting in _FLOAT32_SETTINGS:
            if setting.fp32_precision != "ieee":
                _overridden_settings.append((setting, setting.fp32_precision))
                setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _float32_lock:
            _float32_entry_count -= 1
            while _overridden_settings and not _float32_entry_count:
                setting, precision = _overridden_settings.pop()
                setting.fp32_precision = precision


@contextmanager
def _use_float32_default() -> Iterator[None]:
    with _dtype_lock:
        _caller_dtypes.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        with _dtype_lock:
            if (dtype := _caller_dtypes.pop()) != torch.float32:
                torch.set_default_dtype(dtype)

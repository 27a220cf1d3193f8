"""Selection of the fastest device and precision."""

import os
import re
from typing import Literal, get_args

import torch

from handful.errors import HandfulError, emit_warnings

Precision = Literal["float32", "bfloat16", "int8"]


def select_device() -> torch.device:
    """Return CUDA, then MPS, then the CPU, unless HANDFUL_DEVICE names one.

    A CUDA device has an index, because a worker thread does not inherit the current device.
    """
    if name := os.environ.get("HANDFUL_DEVICE"):
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise HandfulError(f"HANDFUL_DEVICE is '{name}', which PyTorch cannot use here.") from error
        if device.type == "cuda" and (reason := _describe_missing_kernels(device)):
            raise HandfulError(f"HANDFUL_DEVICE is '{name}', but {reason}.")
        return device
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        if not (reason := _describe_missing_kernels(device)):
            return device
        emit_warnings(f"Using the CPU, because {reason}.")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _describe_missing_kernels(device: torch.device) -> str | None:
    """Return why the installed PyTorch cannot run on a CUDA device, or None if it can."""
    # A ROCm build lists `gfx` architectures, which are not checked.
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(device)
    # Binary code (sm) runs within its major version, and PTX (compute) on any later version.
    if not architectures or any(
        (int(code_major), int(code_minor)) <= (major, minor)
        and (kind == "compute" or int(code_major) == major)
        for kind, code_major, code_minor in architectures
    ):
        return None
    return f"PyTorch {torch.__version__} has no kernels for {device}, of compute capability {major}.{minor}"


def select_precision(device: torch.device, allow_int8: bool = False) -> Precision:
    """Return the fastest type that the hardware multiplies natively, unless HANDFUL_PRECISION names one."""
    has_int8 = allow_int8 and device.type == "cpu" and has_cpu_feature("avx512_vnni", "avx_vnni")
    if name := os.environ.get("HANDFUL_PRECISION"):
        if name not in get_args(Precision):
            raise HandfulError(f"HANDFUL_PRECISION is '{name}'. Use {', '.join(get_args(Precision))}.")
        return "int8" if name == "int8" and has_int8 else "bfloat16" if name == "bfloat16" else "float32"
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    # With AMX, bfloat16 is as fast as int8 and closer to float32.
    if has_int8 and not has_cpu_feature("amx_bf16"):
        return "int8"
    return "bfloat16" if device.type == "cpu" and has_cpu_feature("avx512_bf16") else "float32"


def has_cpu_feature(*features: str) -> bool:
    """Return whether oneDNN can use any of these instruction sets."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(feature) for feature in features)

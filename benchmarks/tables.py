"""Results as Markdown."""

import platform
from collections.abc import Sequence

from handful._utils.parallel import count_usable_cores


def print_machine() -> None:
    import torch

    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(f"{processor}, {count_usable_cores()} cores{gpu}, PyTorch {torch.__version__}\n")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))

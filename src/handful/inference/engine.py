"""What every inference engine provides, and the worker threads that feed one."""

from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from contextlib import closing
from itertools import chain
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from handful._utils.hardware import Precision
from handful._utils.parallel import map_without_gradients, split_batches
from handful._utils.progress import track_progress
from handful._utils.torch_state import use_torch_defaults
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.inference.torch_engine import TorchEngine

T = TypeVar("T")
R = TypeVar("R")

# From an encoder and float images [N, 3, H, W] to one row for each image.
FeatureFunction = Callable[[Encoder, Tensor], Tensor]


class InferenceEngine(Protocol):
    """Runs one encoder without gradients, from several threads. No row depends on the other images."""

    encoder: Encoder  # As it was given. An engine never changes it.
    device: torch.device
    precision: Precision
    batch_size: int  # The number of images that one thread should pass to `run`.

    def run(self, function: FeatureFunction, images: Tensor) -> Tensor:
        """Return `function(encoder, images)` on the CPU, for floats [N, 3, H, W] or bytes [N, H, W, 3]."""

    def get_fallback_engine(self) -> "InferenceEngine":
        """Return the same encoder in floating point, for the decisions that are too close for int8."""


def create_engine(encoder: Encoder, precision: Precision | None = None) -> InferenceEngine:
    """Return the fastest engine for this machine, in `precision` if that is given."""
    return TorchEngine(encoder, precision)


def map_batches(
    engine: InferenceEngine,
    process_batch: Callable[[list[T]], Sequence[R]],
    items: Iterable[T],
    description: str,
    max_lookahead: int | None = None,
) -> Generator[R, None, None]:
    """Call `process_batch` on batches of `items` in worker threads, and yield one result for each item.

    At most `max_lookahead` items are taken from `items` before the first of them has its result.
    """
    item_count = len(items) if isinstance(items, Sized) else None
    batch_size = min(engine.batch_size, max_lookahead // 2) if max_lookahead else engine.batch_size
    max_pending = max_lookahead // batch_size if max_lookahead else None

    def run_batch(batch: list[T]) -> Sequence[R]:
        with use_torch_defaults(), torch.inference_mode():
            return process_batch(batch)

    with closing(map_without_gradients(run_batch, split_batches(items, batch_size), max_pending)) as results:
        yield from track_progress(chain.from_iterable(results), description, item_count)


def check_finite(engine: InferenceEngine, features: Tensor) -> None:
    if not features.isfinite().all():
        raise HandfulError(f"The encoder {engine.encoder.spec.name} returns values that are not finite.")

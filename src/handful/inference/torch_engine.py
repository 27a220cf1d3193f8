"""The PyTorch engine."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from handful._utils.hardware import Precision, select_device, select_precision
from handful._utils.torch_state import lock_device, use_ieee_float32, use_torch_defaults
from handful.data.transforms import convert_to_float
from handful.encoders.encoder import Encoder
from handful.inference.packing import copy_for_inference

# The fastest on one core. A transformer's activations leave the cache sooner.
_CPU_BATCH_PIXELS, _CPU_TRANSFORMER_BATCH_PIXELS = 4 * 224 * 224, 224 * 224
_GPU_BATCH_PIXELS = 32 * 224 * 224
_MAX_BATCH_SIZE = 96


class TorchEngine:
    """An `InferenceEngine`. It pads every batch to one size, since kernels round differently by shape."""

    def __init__(self, encoder: Encoder, precision: Precision | None = None) -> None:
        self.encoder, self.device, spec = encoder, select_device(), encoder.spec
        self.precision = precision or select_encoder_precision(encoder, self.device, spec.allow_int8)
        with use_torch_defaults(), lock_device(self.device):
            self._optimized_encoder = copy_for_inference(encoder, self.device, self.precision)
        if self.device.type != "cpu":
            pixel_count = _GPU_BATCH_PIXELS
        elif isinstance(encoder.network, VisionTransformer):
            pixel_count = _CPU_TRANSFORMER_BATCH_PIXELS
        else:
            pixel_count = _CPU_BATCH_PIXELS
        self.batch_size = (
            1 if self.precision == "int8" else max(1, min(_MAX_BATCH_SIZE, pixel_count // spec.size**2))
        )
        self._fallback_engine: TorchEngine | None = None

    @use_ieee_float32()
    def run(self, function: Callable[[Encoder, Tensor], Tensor], images: Tensor) -> Tensor:
        results = []
        for batch in images.split(self.batch_size):
            padding_count = self.batch_size - len(batch)
            with lock_device(self.device):
                inputs = batch.to(self.device)
                inputs = convert_to_float(inputs) if inputs.dtype == torch.uint8 else inputs
                padded = F.pad(inputs, (0, 0, 0, 0, 0, 0, 0, padding_count)) if padding_count else inputs
                results.append(function(self._optimized_encoder, padded)[: len(batch)].cpu())
        return torch.cat(results)

    def get_fallback_engine(self) -> "TorchEngine":
        if not self._fallback_engine:
            self._fallback_engine = TorchEngine(self.encoder, select_precision(self.device))
        return self._fallback_engine


def select_encoder_precision(encoder: Encoder, device: torch.device, allow_int8: bool = False) -> Precision:
    """Return the type to cast the weights to. A user's network may mix them with float32 tensors."""
    return "float32" if encoder.spec.is_custom else select_precision(device, allow_int8)

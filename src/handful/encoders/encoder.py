"""The one type of encoder, whether its network is timm's, a user's or the result of `train`."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from handful import defaults
from handful._utils.hardware import Precision
from handful._utils.torch_state import fork_random_state, use_ieee_float32, use_torch_defaults
from handful.data.transforms import resize_images
from handful.encoders.backbones import get_backbone_name
from handful.errors import HandfulError
from handful.schema import EncoderSpec, dump_record, parse_record

FEATURE_MAP_SIZE = 8
_MIN_CONVOLUTION_COUNT = 4  # Pixels identify repeated shots better than a shallower network's map.
_MAX_UNFUSED_SIZE = 256  # Unfused attention needs memory in the square of the token count.


class Encoder(nn.Module):
    """A module from images to embeddings, which does its own resizing and normalisation.

    It takes floats `[N, 3, H, W]` in [0, 1], and returns float32 `[N, embedding_dim]`. One that has learnt
    variances returns the means and the log-variances side by side, `[N, 2 * embedding_dim]`.

    Get one from `load_encoder` or `Encoder.from_module`.

    Args:
        spec: Its name, input size, normalisation and settings.
        network: The module that embeds the resized and normalised images. Its mode is left as it is.

    Example:
        ```python
        encoder = handful.load_encoder("resnet18")
        embeddings = encoder(torch.rand(8, 3, 100, 150))  # [8, 512]
        ```
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, network: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.network: Any = network
        self.training = network.training
        device = next(network.parameters(), torch.empty(0)).device
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(name, torch.tensor(values, device=device).view(-1, 1, 1), persistent=False)

    @classmethod
    @use_torch_defaults()
    def from_module(
        cls,
        network: nn.Module,
        size: int,
        *,
        mean: Sequence[float] = (0.0, 0.0, 0.0),
        std: Sequence[float] = (1.0, 1.0, 1.0),
        name: str | None = None,
    ) -> Self:
        """Wrap your own network. Neither this nor any later fit or evaluation changes it.

        Args:
            network: A module from `[N, 3, size, size]` to `[N, embedding_dim]`. Further output axes are
                flattened. If only some of its parameters require gradients, only those are trained.
            size: The side of the square that images are resized to.
            mean: Subtracted from each channel. By default the network gets pixels in [0, 1].
            std: What each channel is then divided by.
            name: The name in saved files, which open once a [backbone][handful.register_backbone] of that
                name is registered. The default is its registered name, or else its class's.

        Example:
            ```python
            network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2))
            model = Classifier(encoder=Encoder.from_module(network, size=32)).fit("photos/")
            ```
        """
        if not isinstance(network, nn.Module):
            raise HandfulError(f"network must be an instance of torch.nn.Module, got {network!r}.")
        if type(size) is not int or not 1 <= size <= defaults.MAX_IMAGE_SIZE:
            raise HandfulError(f"size must be an integer from 1 to {defaults.MAX_IMAGE_SIZE}, got {size!r}.")
        name = name or get_backbone_name(network)
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise HandfulError(f"The network {name} has uninitialised lazy layers. Call it once first.")
        try:
            spec = EncoderSpec(name, size, list(map(float, mean)), list(map(float, std)), is_custom=True)
            spec = replace(spec, frozen_parameters=_list_frozen_parameters(network))
            encoder = cls(parse_record(EncoderSpec, dump_record(spec)), network)
            encoder.embed_test_pattern()
        except Exception as error:  # A user's code may raise any type.
            raise HandfulError(
                f"The network {name} must map images [N, 3, {size}, {size}] to a tensor "
                f"[N, embedding_dim]: {error}"
            ) from error
        return encoder

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.preprocess(images)
        embed = self.network.forward_concatenated if self.spec.concat_features else self.embed_normalized
        if not self.spec.flip_tta:
            return embed(inputs).float()
        return embed(torch.cat([inputs, inputs.flip(3)])).float().unflatten(0, (2, -1)).mean(0)

    def preprocess(self, images: Tensor) -> Tensor:
        return self.normalize(resize_images(images, self.spec.size))

    def normalize(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).to(next(self.network.parameters(), self.mean).dtype)

    def embed_normalized(self, inputs: Tensor) -> Tensor:
        return torch.atleast_2d(self.network(inputs)).flatten(1)  # A user's `squeeze` drops a batch of one.

    @torch.no_grad()  # A TorchScript module's copy would join the original's graph.
    def copy_frozen(self) -> Self:
        """Return a float32 copy on the CPU, in evaluation mode and without gradients for its weights."""
        # A network may keep activations in attributes, and `deepcopy` refuses a tensor that has a graph.
        attributes = (value for module in self.modules() for value in vars(module).values())
        memo = {
            id(value): value.detach() for value in attributes if torch.is_tensor(value) and not value.is_leaf
        }
        return copy.deepcopy(self, memo).to("cpu", torch.float32).eval().requires_grad_(False)

    @torch.no_grad()
    @use_ieee_float32()
    def embed_test_pattern(self) -> Tensor:
        """Return the embeddings [2, D] of two fixed images, which identify the network's function."""
        with fork_random_state(seed=0):
            images = resize_images(torch.rand(2, 3, 16, 16), self.spec.size)
            embeddings = self.copy_frozen()(images)
        if len(embeddings) != len(images):
            raise ValueError(f"2 images gave the shape {list(embeddings.shape)}")
        return embeddings

    @property
    def memory_format(self) -> torch.memory_format:
        """The fastest layout that is safe. A user's `view` fails on channels-last maps."""
        return torch.contiguous_format if self.spec.is_custom else torch.channels_last

    @property
    def is_token_transformer(self) -> bool:
        network = self.network
        return type(network) is VisionTransformer and network.has_class_token and len(network.blocks) > 3

    def extract_layers(self, images: Tensor) -> list[Tensor]:
        """Return the embedding, then statistics of intermediate layers if they are in use, each [N, dim]."""
        if self.spec.use_intermediates and self._has_intermediates:
            return self._extract_intermediates(images)[0]
        return [self(images)]

    def extract_layers_and_map(self, images: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Return `extract_layers`, and an intermediate feature map [N, C, H, W] if there is one."""
        if self._has_intermediates:
            layers, feature_map = self._extract_intermediates(images)
            return layers if self.spec.use_intermediates else layers[:1], feature_map
        if self.spec.is_custom:
            with _ConvolutionRecorder() as recorder:
                embeddings = self(images)
            if len(recorder.outputs) < _MIN_CONVOLUTION_COUNT:
                return [embeddings], F.pixel_unshuffle(resize_images(images, 2 * FEATURE_MAP_SIZE), 2)
            return [embeddings], _select_map(recorder.outputs)[: len(images)]
        backbone = self.network.backbone if self.spec.gaussian_dim else self.network
        if hasattr(backbone, "forward_intermediates"):
            maps = backbone.forward_intermediates(self.preprocess(images), intermediates_only=True)
            feature_map = _select_map(maps)
        else:
            forward = getattr(backbone, "forward_trunk", None) or backbone.forward_features
            feature_map = forward(self.preprocess(images))
        return [self(images)], feature_map if torch.is_tensor(feature_map) and feature_map.ndim == 4 else None

    @torch.no_grad()
    def compute_layer_dims(self) -> list[int]:
        """Return the dimension of each of `extract_layers`, without any log-variances."""
        if self.spec.gaussian_dim:
            return [self.spec.gaussian_dim]
        return [layer.shape[1] for layer in self.extract_layers(self.mean.new_zeros(1, 3, 1, 1))]

    @property
    def _has_intermediates(self) -> bool:
        if self.spec.is_custom or self.spec.flip_tta:  # timm's intermediates would bypass `forward`.
            return False
        return self.is_token_transformer or (
            hasattr(self.network, "forward_intermediates") and hasattr(self.network, "feature_info")
        )

    def _extract_intermediates(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        network = self.network
        intermediates: Any
        if self.is_token_transformer:
            depth = len(network.blocks)
            output, intermediates = network.forward_intermediates(
                self.preprocess(images),
                sorted({depth // 3 - 1, 2 * depth // 3 - 1, depth - 2}),
                return_prefix_tokens=True,
                norm=True,
                output_fmt="NLC",
            )
            statistics = [prefix[:, 0].float() for _, prefix in (intermediates[0], intermediates[-1])]
            statistics += [_compute_std(patches.float(), 1) for patches, _ in intermediates[1:]]
            patches = intermediates[1][0]
            feature_map = patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))
        else:
            output, intermediates = network.forward_intermediates(self.preprocess(images))
            maps = [stage.float().flatten(2) for stage in intermediates[:-1][-2:]]
            statistics = [stage.mean(2) for stage in maps] + [_compute_std(stage, 2) for stage in maps]
            feature_map = _select_map(intermediates)
        return [network.forward_head(output).float(), *statistics], feature_map


@contextmanager
def disable_fused_attention(encoder: Encoder, precision: Precision) -> Iterator[None]:
    """On a CPU in bfloat16, fused attention's backward pass takes as long as all the linear layers."""
    is_slow = precision == "bfloat16" and encoder.mean.device.type == "cpu"
    modules = encoder.modules() if is_slow and encoder.spec.size <= _MAX_UNFUSED_SIZE else ()
    fused_modules: list[Any] = [module for module in modules if getattr(module, "fused_attn", False)]
    for module in fused_modules:
        module.fused_attn = False
    try:
        yield
    finally:
        for module in fused_modules:
            module.fused_attn = True


class _ConvolutionRecorder(TorchFunctionMode):
    """Collects the calling thread's convolution outputs. Forward hooks would mix those of all threads."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        if func is F.conv2d:
            self.outputs.append(output)
        return output


def _list_frozen_parameters(network: nn.Module) -> list[str]:
    """A network that is frozen whole was prepared for inference, which says nothing about training."""
    names = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    return names if any(parameter.requires_grad for parameter in network.parameters()) else []


def _select_map(feature_maps: list[Tensor]) -> Tensor:
    """Return the deepest map of the first two thirds whose side is at least FEATURE_MAP_SIZE."""
    candidates = feature_maps[: math.ceil(2 * len(feature_maps) / 3)]
    return max(reversed(candidates), key=lambda feature_map: min(feature_map.shape[-1], FEATURE_MAP_SIZE))


def _compute_std(values: Tensor, dim: int) -> Tensor:
    """Return the standard deviation, with a gradient that stays finite on a flat image."""
    return ((values - values.mean(dim, keepdim=True)).square().mean(dim) + 1e-8).sqrt()

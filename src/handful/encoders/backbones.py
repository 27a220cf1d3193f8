"""The backbones of the few-shot literature, and the registry that users add theirs to."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from timm.layers.cbam import ChannelAttn
from torch import Tensor, nn

from handful.errors import HandfulError
from handful.plugins import Registry
from handful.schema import SUBMODULE_KEYS

_LOG_VARIANCE_BOUND = 5.0


class _SchemaModule(nn.Module):
    """A module whose state dict names its children as the file schema does."""

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_rename_to_stored_keys)
        self.register_load_state_dict_pre_hook(_rename_to_attributes)


def _rename_to_stored_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    _rename_children(state, prefix, SUBMODULE_KEYS)


def _rename_to_attributes(_: nn.Module, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    _rename_children(state, prefix, {key: attribute for attribute, key in SUBMODULE_KEYS.items()})


def _rename_children(state: dict[str, Tensor], prefix: str, new_names: dict[str, str]) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        child_name, _, suffix = key.removeprefix(prefix).partition(".")
        state[f"{prefix}{new_names.get(child_name, child_name)}.{suffix}"] = state.pop(key)


class Attention(_SchemaModule):
    """CBAM (Woo et al., 2018): a gate on each channel, then a gate on each position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel_gate = ChannelAttn(channels, rd_ratio=1 / 16)
        self.spatial_gate = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.channel_gate(maps)
        pooled = torch.cat([maps.mean(1, keepdim=True), maps.amax(1, keepdim=True)], 1)
        return maps * self.spatial_gate(pooled).sigmoid()


class ResidualBlock(_SchemaModule):
    def __init__(self, residual: list[nn.Module], shortcut: list[nn.Module], output: list[nn.Module]) -> None:
        super().__init__()
        self.residual, self.shortcut, self.output = (
            nn.Sequential(*layers) for layers in (residual, shortcut, output)
        )

    def forward(self, maps: Tensor) -> Tensor:
        return self.output(self.residual(maps) + self.shortcut(maps))


class Backbone(_SchemaModule):
    """A network in three parts: training may attack the stem's output, and branch before the last stage."""

    def __init__(
        self,
        stem: list[nn.Module],
        middle_stages: list[nn.Module],
        last_stage: list[nn.Module],
        global_pool: bool = True,
    ) -> None:
        super().__init__()
        self.stem, self.middle_stages, self.last_stage = (
            nn.Sequential(*layers) for layers in (stem, middle_stages, last_stage)
        )
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1) if global_pool else nn.Identity(), nn.Flatten())

    def forward(self, images: Tensor, feature_perturbation: Tensor | None = None) -> Tensor:
        return self.forward_last_stage(self.forward_trunk(images, feature_perturbation))

    def forward_trunk(self, images: Tensor, feature_perturbation: Tensor | None = None) -> Tensor:
        maps = self.stem(images)
        return self.middle_stages(
            maps if feature_perturbation is None else maps + feature_perturbation.to(maps.dtype)
        )

    def forward_last_stage(self, maps: Tensor) -> Tensor:
        return self.pool(self.last_stage(maps))

    def forward_concatenated(self, images: Tensor) -> Tensor:
        """Return the pooled maps of the last stage's blocks side by side, the last first."""
        maps = [self.forward_trunk(images)]
        for block in self.last_stage:
            maps.append(block(maps[-1]))
        return torch.cat([self.pool(block_output) for block_output in maps[:0:-1]], 1)

    def compute_stem_shape(self, size: int) -> torch.Size:
        stem = copy.deepcopy(self.stem).to("meta").eval()
        return stem(torch.empty(1, 3, size, size, device="meta")).shape[1:]


class GaussianNetwork(nn.Module):
    """A backbone that returns a mean and a bounded log-variance side by side, [N, 2 * embedding_dim]."""

    def __init__(self, backbone: nn.Module, embedding_dim: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.mean, self.log_variance = (nn.Linear(embedding_dim, embedding_dim) for _ in range(2))
        # It starts as the backbone with unit variance, so a stage that trains only the means loses nothing.
        nn.init.eye_(self.mean.weight)
        for tensor in (self.mean.bias, self.log_variance.weight, self.log_variance.bias):
            nn.init.zeros_(tensor)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.compute_gaussians(self.backbone(*inputs).flatten(1))

    def compute_gaussians(self, features: Tensor) -> Tensor:
        log_variance = _LOG_VARIANCE_BOUND * (self.log_variance(features) / _LOG_VARIANCE_BOUND).tanh()
        return torch.cat([self.mean(features), log_variance], 1)


def create_conv4(attention: bool) -> Backbone:
    blocks: list[nn.Module] = [
        nn.Sequential(
            *_create_conv_bn(channels, 64), *_create_gates(64, attention), nn.ReLU(), nn.MaxPool2d(2)
        )
        for channels in (3, 64, 64, 64)
    ]
    return Backbone(blocks[:1], blocks[1:3], blocks[3:], global_pool=False)


def create_narrow_resnet12(attention: bool) -> Backbone:
    """ANROT-HELANet's: a convolution, then five basic blocks."""
    create_block = functools.partial(_create_basic_block, attention=attention, activation=nn.ReLU)
    middle_stages = [create_block(32, 64, 2), create_block(64, 128, 2), create_block(128, 128, 1)]
    stem = [*_create_conv_bn(3, 64), nn.ReLU(), create_block(64, 32, 1)]
    return Backbone(stem, middle_stages, [create_block(128, 256, 2)])


def create_quick_resnet12(attention: bool) -> Backbone:
    """The narrow one with its costly full-size block moved to the end, and SiLU for adversarial training."""
    create_block = functools.partial(_create_basic_block, attention=attention, activation=nn.SiLU)
    middle_stages = [create_block(64, 128, 2), create_block(128, 128, 1)]
    last_stage = [create_block(128, 256, 2), create_block(256, 256, 1)]
    return Backbone([*_create_conv_bn(3, 32), nn.SiLU(), create_block(32, 64, 2)], middle_stages, last_stage)


def create_wide_resnet12(attention: bool) -> Backbone:
    """The usual one of the literature: four blocks of three convolutions."""

    def create_block(in_channels: int, out_channels: int) -> nn.Module:
        residual = _create_conv_bn(in_channels, out_channels)
        for _ in range(2):
            residual += [nn.LeakyReLU(0.1), *_create_conv_bn(out_channels, out_channels)]
        residual += _create_gates(out_channels, attention)
        shortcut = _create_conv_bn(in_channels, out_channels, 1)
        return ResidualBlock(residual, shortcut, [nn.LeakyReLU(0.1), nn.MaxPool2d(2)])

    return Backbone(
        [create_block(3, 64)], [create_block(64, 160), create_block(160, 320)], [create_block(320, 640)]
    )


def create_wrn_28_10(attention: bool) -> Backbone:
    """Zagoruyko and Komodakis (2016): three stages of four pre-activation blocks."""

    def create_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
        residual = [
            *_create_conv_bn(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            *_create_gates(out_channels, attention),
        ]
        if in_channels == out_channels:
            return ResidualBlock([nn.BatchNorm2d(in_channels), nn.ReLU(), *residual], [], [])
        return ResidualBlock(residual, [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)], [])

    def create_stage(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
        blocks = [create_block(in_channels, out_channels, stride)]
        blocks += [create_block(out_channels, out_channels, 1) for _ in range(3)]
        return [*blocks, nn.BatchNorm2d(out_channels), nn.ReLU()]

    first_stage = create_stage(16, 160, 1)
    stem = [*_create_conv_bn(3, 16), nn.ReLU(), first_stage[0]]
    return Backbone(stem, first_stage[1:] + create_stage(160, 320, 2), create_stage(320, 640, 2))


def create_googlenet(pretrained: bool = False) -> Backbone:
    """InceptionV1, which FLAT uses on CUB. Its last two inception modules are the last stage."""
    from torchvision.models import GoogLeNet, GoogLeNet_Weights

    network = GoogLeNet(aux_logits=False, init_weights=False)
    if pretrained:
        source = GoogLeNet_Weights.IMAGENET1K_V1
        try:
            weights = source.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except OSError as error:
            raise HandfulError(
                f"Cannot download GoogLeNet's weights. Put {source.url} into PyTorch's hub/checkpoints "
                "directory, or set network.backbone = 'resnet18'."
            ) from error
        network.load_state_dict({key: value for key, value in weights.items() if not key.startswith("aux")})
    layers = list(network.children())
    split_index = layers.index(network.inception5a)
    return Backbone(layers[:2], layers[2:split_index], [network.inception5a, network.inception5b])


def _create_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]


def _create_gates(channels: int, attention: bool) -> list[nn.Module]:
    return [Attention(channels)] if attention else []


def _create_basic_block(
    in_channels: int, out_channels: int, stride: int, attention: bool, activation: type[nn.Module]
) -> nn.Module:
    residual = [
        *_create_conv_bn(in_channels, out_channels, 3, stride),
        activation(),
        *_create_conv_bn(out_channels, out_channels),
    ]
    shortcut = _create_conv_bn(in_channels, out_channels, 1, stride) if in_channels != out_channels else []
    return ResidualBlock(residual + _create_gates(out_channels, attention), shortcut, [activation()])


BACKBONES: dict[str, Callable[[bool], Backbone]] = {
    "conv4": create_conv4,
    "resnet12-narrow": create_narrow_resnet12,
    "resnet12-quick": create_quick_resnet12,
    "resnet12": create_wide_resnet12,
    "wrn-28-10": create_wrn_28_10,
}
GOOGLENET_NAME = "googlenet"
CUSTOM_BACKBONES: Registry[Callable[[], nn.Module]] = Registry(
    "backbone", reserved_names=[*BACKBONES, GOOGLENET_NAME]
)


def register_backbone(backbone: Any = None, /, *, name: str | None = None) -> Any:
    """Register a network under a name, for `network.backbone`, `--encoder` and saved files.

    Use it as `@register_backbone` or `@register_backbone("name")`.

    Args:
        backbone: An `nn.Module` subclass or a function, which builds the network when it is called without
            arguments. The network maps pixels `[N, 3, size, size]` in [0, 1] to `[N, embedding_dim]`.
        name: The default is the name of the class or function.

    Example:
        ```python
        @handful.register_backbone("patches")
        def create_patch_network():
            return nn.Sequential(nn.Conv2d(3, 64, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        ```
    """
    return CUSTOM_BACKBONES.register(backbone, name, _prepare_backbone)


def get_backbone_name(network: nn.Module) -> str:
    """Return the name under which `network` was registered, or else that of its class."""
    class_names = (name for name, entry in CUSTOM_BACKBONES.items() if entry is type(network))
    return vars(network).get("_registered_name") or next(class_names, type(network).__name__)


def _prepare_backbone(factory: Any, name: str) -> Callable[[], nn.Module]:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise HandfulError(f"The backbone '{name}' must be a class or function that builds the network.")
    if isinstance(factory, type):
        return factory

    @functools.wraps(factory)
    def create_network(*args: Any, **kwargs: Any) -> nn.Module:
        network = factory(*args, **kwargs)
        if isinstance(network, nn.Module):
            vars(network)["_registered_name"] = name  # Its class may be any container.
        return network

    return create_network

"""An inference-only copy of a network, rearranged for speed."""

import copy
from typing import Any

import numpy as np
import torch
from timm.layers import LayerScale, Mlp
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from handful._utils.hardware import Precision, has_cpu_feature
from handful.encoders.encoder import Encoder

# A convolution, its batch norm, and the activation that directly follows.
_RESNET_SEQUENCES: dict[type, list[tuple[str, str, str]]] = {
    ResNet: [("conv1", "bn1", "act1")],
    BasicBlock: [("conv1", "bn1", "act1"), ("conv2", "bn2", "")],
    Bottleneck: [("conv1", "bn1", "act1"), ("conv2", "bn2", "act2"), ("conv3", "bn3", "")],
}


class _FirstToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, :1]


def copy_for_inference(encoder: Encoder, device: torch.device, precision: Precision) -> Encoder:
    """Return a copy that shares the weights until a step replaces them. None is changed in place."""
    shared_weights = {id(weight): nn.Parameter(weight.detach(), False) for weight in encoder.parameters()}
    network = copy.deepcopy(encoder.network, shared_weights).eval().to(device)
    if not encoder.spec.is_custom:
        network = _optimize_network(network, device, precision)
    return Encoder(encoder.spec, network).to(device)


def _optimize_network(network: nn.Module, device: torch.device, precision: Precision) -> nn.Module:
    is_native = precision != "bfloat16" or has_cpu_feature("avx512_bf16")
    pack = device.type == "cpu" and is_native and has_cpu_feature("avx2")
    if type(network) is not VisionTransformer:
        _fuse_convolutions(network, pack)
        network = network.to(memory_format=torch.channels_last)
    elif all(type(block) is Block and type(block.mlp) is Mlp for block in network.blocks):
        for block in network.blocks:
            _fold_scales(block)
            if pack and precision != "float32":
                _pack_block(block, precision)
        if network.global_pool == "token":
            _keep_class_token(network.blocks[-1])
    return network.bfloat16() if precision == "bfloat16" else network


def _fuse_convolutions(network: nn.Module, pack: bool) -> None:
    """Fold batch norm, and ReLU where it can, into the convolution, in modules whose order is known."""
    for parent in list(network.modules()):
        if type(parent) is nn.Sequential:
            names = [name for name, _ in parent.named_children()]
            sequences = list(zip(names, names[1:], [*names[2:], ""], strict=False))
        else:
            sequences = _RESNET_SEQUENCES.get(type(parent), [])
        for conv_name, norm_name, relu_name in sequences:
            conv, norm = getattr(parent, conv_name), getattr(parent, norm_name)
            if (
                type(conv) is not nn.Conv2d
                or type(norm) is not nn.BatchNorm2d
                or not norm.track_running_stats
            ):
                continue
            fused: Any = fuse_conv_bn_eval(conv, norm)
            if pack and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
                relu = type(getattr(parent, relu_name, None)) is nn.ReLU
                fused = PackedConv(fused, relu)
                if relu:
                    setattr(parent, relu_name, nn.Identity())
            setattr(parent, conv_name, fused)
            setattr(parent, norm_name, nn.Identity())


def _fold_scales(block: Any) -> None:
    """Move each LayerScale into the layer before it."""
    for name, linear in (("ls1", block.attn.proj), ("ls2", block.mlp.fc2)):
        if isinstance(scale := getattr(block, name), LayerScale):
            linear.weight.data = linear.weight * scale.gamma[:, None]
            if linear.bias is not None:
                linear.bias.data = linear.bias * scale.gamma
            setattr(block, name, nn.Identity())


def _pack_block(block: Any, precision: Precision) -> None:
    attention, mlp = block.attn, block.mlp
    packed = Int8Linear if precision == "int8" else Bfloat16Linear
    gelu = type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
    after_gelu = gelu and precision == "int8" and type(mlp.norm) is nn.Identity
    attention.qkv, attention.proj = packed(attention.qkv), packed(attention.proj)
    mlp.fc1, mlp.fc2 = packed(mlp.fc1, gelu), (Int8AfterGelu if after_gelu else packed)(mlp.fc2)
    if gelu:
        mlp.act = nn.Identity()


def _keep_class_token(block: Any) -> None:
    """Only the class token of the last block is read, so its other tokens skip the linear layers."""
    block.attn.proj = nn.Sequential(_FirstToken(), block.attn.proj)
    block.norm2 = nn.Sequential(_FirstToken(), block.norm2)


_TYPICAL_TOKEN_COUNT = 257  # Only a hint for oneDNN's choice of layout.
_GELU_MINIMUM = -0.17


def _get_post_operation(gelu: bool) -> tuple[str, list[float], str]:
    return ("gelu", [], "none") if gelu else ("none", [], "")


class PackedConv(nn.Module):
    """Packs its weights on the first call, since their best layout depends on the input's shape."""

    def __init__(self, conv: nn.Conv2d, relu: bool = False) -> None:
        super().__init__()
        self.conv = conv
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.post_operation: tuple[str, list[float], str] = ("relu" if relu else "none", [], "")
        self.packed: Tensor | None = None

    def forward(self, maps: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(
                self.conv.weight, *self.geometry, maps.shape
            )
        maps = maps.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(
            maps, self.packed, self.conv.bias, *self.geometry, *self.post_operation
        )


class Bfloat16Linear(nn.Module):
    def __init__(self, linear: nn.Linear, gelu: bool = False) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.bfloat16(), _TYPICAL_TOKEN_COUNT)
        self.bias = None if linear.bias is None else linear.bias.bfloat16()
        self.post_operation = _get_post_operation(gelu)

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(tokens, self.packed, self.bias, *self.post_operation)


class Int8Linear(nn.Module):
    """Weights scaled by output channel, inputs by the range of the whole call: give it one image a call."""

    def __init__(self, linear: nn.Linear, gelu: bool = False) -> None:
        super().__init__()
        self.scales = linear.weight.abs().amax(1).clamp_min(1e-20) / 127
        quantized = (linear.weight / self.scales[:, None]).round_()
        shape = [_TYPICAL_TOKEN_COUNT, linear.in_features]
        self.packed = torch.ops.onednn.qlinear_prepack(quantized.to(torch.int8), shape)
        self.zero_points = torch.zeros(linear.out_features, dtype=torch.long)
        self.row_sums = quantized.sum(1) * self.scales
        self.bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.detach()
        self.post_operation = _get_post_operation(gelu)

    def forward(self, tokens: Tensor) -> Tensor:
        low, high = (float(bound) for bound in torch.aminmax(tokens))
        scale = (high - low) / 255 or 1.0
        quantized = torch.add(torch.tensor(0.5 - low / scale), tokens, alpha=1 / scale)
        return self._multiply(quantized, scale, self.bias.add(self.row_sums, alpha=low))

    def _multiply(self, quantized: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        unsigned = torch.from_numpy(quantized.numpy().astype(np.uint8))  # Four times as fast as torch's cast.
        weights = (self.packed, self.scales, self.zero_points)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, scale, 0, *weights, bias, 1.0, 0, torch.float32, *self.post_operation
        )


class Int8AfterGelu(Int8Linear):
    """Scales each token by itself, since a few tokens have far larger activations. Overwrites its input."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.bias = self.bias + _GELU_MINIMUM * self.row_sums

    def forward(self, tokens: Tensor) -> Tensor:
        scales = (tokens.amax(-1, keepdim=True).clamp_min_(0) - _GELU_MINIMUM) / 255
        inverse = scales.reciprocal()
        quantized = tokens.mul_(inverse).add_(0.5 - _GELU_MINIMUM * inverse)
        return self._multiply(quantized, 1.0, None).mul_(scales).add_(self.bias)

"""Builds encoders: pretrained ones, new ones to train, and empty ones for a file's weights."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import HfHubHTTPError
from timm.models.resnet import ResNet
from torch import nn
from torch.overrides import TorchFunctionMode

from handful import defaults
from handful._utils.torch_state import fork_random_state, suppress_logs
from handful.encoders.backbones import (
    BACKBONES,
    CUSTOM_BACKBONES,
    GOOGLENET_NAME,
    Backbone,
    GaussianNetwork,
    create_googlenet,
)
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError, format_suggestion
from handful.schema import Branch, EncoderSpec

_MEAN, _STD = [0.5, 0.5, 0.5], [0.25, 0.25, 0.25]
_GOOGLENET_STD = [0.5, 0.5, 0.5]  # What its published weights expect.
_DINOV2_SIZE = 224  # Its own 518 pixels cost seven times as much.
_RANDOM_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "erfinv_"}


class EncoderParts(NamedTuple):
    encoder: Encoder  # In evaluation mode.
    embedding_dim: int  # Without any log-variances.
    branch_stage: nn.Module | None = None  # What `network.branch` gives a loss to read.


def create_encoder(
    name: str,
    size: int,
    classes: list[str],
    attention: bool = False,
    gaussian: bool = False,
    pretrained: bool = False,
    branch: Branch = "shared",
) -> EncoderParts:
    """Return an encoder that is about to be trained on `classes`."""
    if attention and name not in BACKBONES:
        raise HandfulError(f"Only {', '.join(BACKBONES)} take attention. Set network.attention = false.")
    if pretrained and name in BACKBONES:
        raise HandfulError(f"{name} has no pretrained weights. Set network.pretrained = false.")
    if name == GOOGLENET_NAME:
        encoder = Encoder(EncoderSpec(name, size, _MEAN, _GOOGLENET_STD), create_googlenet(pretrained))
    elif is_custom_backbone(name):
        encoder = create_custom_encoder(name, size)
    elif pretrained:
        encoder = load_pretrained(name, size=size)
    else:
        spec = EncoderSpec(name, size, _MEAN, _STD, attention=attention)
        encoder = Encoder(spec, _create_backbone(spec, _create_timm_network))
    return _extend_encoder(encoder.eval(), classes, gaussian, branch)


def prepare_for_training(
    encoder: Encoder, classes: list[str], gaussian: bool = False, branch: Branch = "shared"
) -> EncoderParts:
    """Return a copy of `encoder` that is about to be trained on `classes`."""
    return _extend_encoder(encoder.copy_frozen(), classes, gaussian, branch)


def _extend_encoder(encoder: Encoder, classes: list[str], gaussian: bool, branch: Branch) -> EncoderParts:
    spec = replace(
        encoder.spec.without_test_time_options(),
        trained_classes=list(dict.fromkeys(encoder.spec.trained_classes + classes)),
        training_epsilon=0.0,  # Training may undo any robustness.
        use_intermediates=True,
        allow_int8=False,
    )
    if branch != "shared":
        if spec.gaussian_dim or spec.branch == "earlier":
            raise HandfulError("An encoder with variances or without its last stage cannot branch any more.")
        spec = replace(spec, branch=branch)
    network, branch_stage = _split_branch(encoder.network.requires_grad_(True), branch, spec)
    if spec.gaussian_dim:
        return EncoderParts(Encoder(spec, network).eval(), spec.gaussian_dim)
    with torch.no_grad():
        embedding_dim = Encoder(spec, network).eval()(torch.zeros(2, 3, spec.size, spec.size)).shape[1]
    spec = replace(spec, gaussian_dim=embedding_dim * gaussian)
    return EncoderParts(_assemble_encoder(spec, network), embedding_dim, branch_stage)


@fork_random_state()
def create_empty_encoder(spec: EncoderSpec) -> Encoder:
    """Return an encoder for stored weights to be loaded into."""
    backbone = _create_backbone(spec, _create_empty_timm_network)
    return _assemble_encoder(spec, _split_branch(backbone, spec.branch, spec)[0])


def is_custom_backbone(name: str) -> bool:
    is_built_in = name in BACKBONES or _find_timm_config(name)
    return name in CUSTOM_BACKBONES or bool(not is_built_in and CUSTOM_BACKBONES.find(name))


def create_custom_encoder(name: str, size: int) -> Encoder:
    return Encoder.from_module(_create_custom_network(name), size, name=name)


def load_pretrained(name: str, weights: Path | None = None, size: int | None = None) -> Encoder:
    """Return a timm model with its published weights, or with those of the file `weights`."""
    config = _get_timm_config(name)
    size = size or (_DINOV2_SIZE if "dinov2" in name else config.input_size[-1])
    if not 8 <= size <= defaults.MAX_IMAGE_SIZE:
        raise HandfulError(f"size must be from 8 to {defaults.MAX_IMAGE_SIZE} pixels, got {size}.")
    if weights is not None and not weights.is_file():
        raise HandfulError(f"The weights file {weights} does not exist.")
    path = weights or _download_weights(name, config)
    # Large activations in some networks ruin int8, so it is allowed only where its accuracy was measured.
    spec = EncoderSpec(name, size, list(config.mean), list(config.std), allow_int8=name == defaults.ENCODER)
    overlay = {"file": str(path), "custom_load": path.suffix == ".npz"}
    try:
        network = _create_empty_timm_network(name, size, pretrained=True, pretrained_cfg_overlay=overlay)
        encoder = Encoder(spec, network).eval().requires_grad_(False)
        if not encoder(torch.zeros(1, 3, size, size)).isfinite().all():
            raise ValueError("it lacks some of the model's weights")
    except Exception as error:  # Each model and file format fails in its own way.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise HandfulError(f"Cannot load {name} at {size} pixels from {path}: {reason}") from error
    return encoder


def _assemble_encoder(spec: EncoderSpec, backbone: nn.Module) -> Encoder:
    return Encoder(
        spec, GaussianNetwork(backbone, spec.gaussian_dim) if spec.gaussian_dim else backbone
    ).eval()


def _create_backbone(spec: EncoderSpec, create_from_timm: Callable[[str, int], nn.Module]) -> nn.Module:
    if spec.is_custom:
        return _create_custom_network(spec.name)
    if spec.name in BACKBONES:
        return BACKBONES[spec.name](spec.attention)
    return create_googlenet() if spec.name == GOOGLENET_NAME else create_from_timm(spec.name, spec.size)


def _create_custom_network(name: str) -> nn.Module:
    factory = CUSTOM_BACKBONES.require(name)
    try:
        network = factory()
    except Exception as error:  # A user's code may raise any type.
        raise HandfulError(f"Calling the backbone '{name}' without arguments raised {error!r}.") from error
    if not isinstance(network, nn.Module):
        raise HandfulError(f"The backbone '{name}' must build a torch.nn.Module, got {network!r}.")
    return network


def _split_branch(
    network: nn.Module, branch: Branch, spec: EncoderSpec
) -> tuple[nn.Module, nn.Module | None]:
    """Return the network that embeds, and the branch's own stage, which reads that network's trunk."""
    if branch == "shared":
        return network, None
    if isinstance(network, ResNet) and not spec.is_custom:
        *layers, last_stage = list(network.children())[:-2]  # Without its pooling and classifier.
        network = Backbone(layers[:4], layers[4:], [last_stage])
    if not isinstance(network, Backbone):
        raise HandfulError(
            "Only built-in backbones and timm's ResNets can branch. Set network.branch = 'shared'."
        )
    branch_stage = copy.deepcopy(nn.Sequential(network.last_stage, network.pool))
    if branch == "earlier":
        network.last_stage = nn.Sequential()
    return network, branch_stage


class _NanInitialization(TorchFunctionMode):
    """Fills new weights with NaN, which is faster than random numbers and exposes one that is not loaded."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            tensor.data.fill_(torch.nan)
            return tensor
        return func(*args, **kwargs)


def _create_timm_network(name: str, size: int, **options: Any) -> nn.Module:
    if _get_timm_config(name).fixed_input_size:
        options["img_size"] = size
    return timm.create_model(name, num_classes=0, **options)


def _create_empty_timm_network(name: str, size: int, **options: Any) -> nn.Module:
    with fork_random_state(), suppress_logs("timm"), _NanInitialization():
        return _create_timm_network(name, size, **options)


def _find_timm_config(name: str) -> Any:
    # Only names from the registry: a hub or directory prefix in a model file must not reach timm.
    with suppress(RuntimeError):  # A known model with an unknown tag.
        return timm.get_pretrained_cfg(name) if ":" not in name and timm.is_model(name) else None
    return None


def _get_timm_config(name: str) -> Any:
    if config := _find_timm_config(name):
        return config
    hint = format_suggestion(name, [*CUSTOM_BACKBONES, *timm.list_pretrained(), *timm.list_models()])
    raise HandfulError(
        f"The encoder '{name}' is neither a file, a timm model nor a registered backbone.{hint}"
    )


@suppress_logs("huggingface_hub")
def _download_weights(name: str, config: Any) -> Path:
    if not config.hf_hub_id:
        raise HandfulError(f"timm publishes no weights for {name}. Pass a file as `weights`.")
    repository = config.hf_hub_id
    file_name = (config.hf_hub_filename or "model.safetensors").replace(
        "pytorch_model.bin", "model.safetensors"
    )
    if isinstance(cached_path := huggingface_hub.try_to_load_from_cache(repository, file_name), str):
        return Path(cached_path)
    try:
        # Without a network this fails at once, where the download would retry for half a minute.
        with suppress(HfHubHTTPError):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, file_name))
        return Path(huggingface_hub.hf_hub_download(repository, file_name))
    except Exception as error:  # The client has no common type for network, proxy and disk failures.
        raise HandfulError(
            f"Cannot download the weights of {name} ({type(error).__name__}). Get "
            f"https://huggingface.co/{repository}/resolve/main/{file_name} on another machine, and pass it "
            "as `weights`."
        ) from error

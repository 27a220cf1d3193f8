"""Grad-CAM (Selvaraju et al., 2017) and attention maps, of clean and of perturbed images."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from handful._utils.torch_state import lock_device, use_ieee_float32
from handful.classifier.model import Model
from handful.data.decoding import ImageInput, decode_image
from handful.data.labels import Label
from handful.data.transforms import convert_to_float
from handful.encoders.backbones import Attention
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.evaluation.conditions import Perturbation
from handful.evaluation.robustness import attack_images, copy_for_attack, corrupt_images

_MIN_FEATURE_MAP_SIZE = 4


class SaliencyError(HandfulError):
    """The model has no feature map, or no gradient with respect to it."""


@dataclass(frozen=True)
class Explanation:
    """A prediction and its heatmaps: the result of [`heat_map`][handful.heat_map].

    `S` is the encoder's input size. All tensors are float32 in [0, 1], on the CPU.

    Attributes:
        label: The predicted class.
        confidence: Its calibrated probability.
        target_label: The class whose evidence `heat` shows.
        image: `[3, S, S]`, the resized image.
        heat: `[S, S]`, the Grad-CAM map. Its maximum is 1, or all of it is 0.
        attention: `[S, S]` maps by title: a vision transformer's last class-token attention, or each spatial
            attention gate. Empty for other networks.

    Example:
        ```python
        explanation = handful.heat_map(model, "new/a.jpg")
        row, column = divmod(int(explanation.heat.argmax()), len(explanation.heat))
        ```
    """

    label: Label
    confidence: float
    target_label: Label
    image: Tensor = field(repr=False)
    heat: Tensor = field(repr=False)
    attention: dict[str, Tensor] = field(default_factory=dict, repr=False)


class Explainer:
    """Computes explanations on a copy of the model. It is not thread-safe."""

    def __init__(self, model: Model) -> None:
        self.model, self.module = model, copy_for_attack(model.strip_examples())
        self.device, self.grad_cam = self.module.encoder.mean.device, GradCam(self.module)

    @use_ieee_float32()
    def explain_image(
        self, source: ImageInput, label: Label | None = None, with_attention: bool = True
    ) -> Explanation:
        """Explain the class `label`, or else the predicted one."""
        model = self.model
        pixels = decode_image(source, model.encoder.spec.size, scale=model.support_set.intensity_scale)
        (prediction,) = model.classify([pixels])
        target = model.get_class_index(prediction.label if label is None else label)
        image = convert_to_float(torch.from_numpy(pixels)[None])
        with lock_device(self.device):
            attention = compute_attention_maps(self.module.encoder, image) if with_attention else {}
            heatmap = self.grad_cam(image, target)
        return Explanation(
            prediction.label, prediction.confidence, model.classes[target], image[0], heatmap, attention
        )

    @use_ieee_float32()
    def explain_perturbed(self, clean: Explanation, perturbation: Perturbation) -> Explanation:
        """Explain the same class on the perturbed image. An attack works against that class."""
        target, image = self.model.get_class_index(clean.target_label), clean.image[None].to(self.device)
        generator = torch.Generator().manual_seed(0)
        if perturbation.is_attack:
            targets = torch.tensor([target], device=self.device)
            image = attack_images(self.module, image, targets, perturbation, generator)
        else:
            image = corrupt_images(image, perturbation, generator)
        confidence, class_index = self.module(image)[0].softmax(0).max(0)
        label, heatmap = self.model.classes[int(class_index)], self.grad_cam(image, target)
        return Explanation(label, float(confidence), clean.target_label, image[0].cpu(), heatmap)


class GradCam:
    """It registers a hook on `module` during a call, so no other thread may use that module meanwhile."""

    def __init__(self, module: Model) -> None:
        self.module, network = module, module.encoder.network
        backbone: Any = getattr(network, "backbone", network)
        self.grid_size = getattr(getattr(backbone, "patch_embed", None), "grid_size", None)
        blocks = getattr(backbone, "blocks", ()) if self.grid_size else ()
        if norms := [block.norm1 for block in blocks if hasattr(block, "norm1")]:
            self.layer = norms[-1]  # After this block, patches no longer affect the class token.
        else:
            self.grid_size, self.layer = None, _select_target_layer(module.encoder)

    def __call__(self, image: Tensor, target: int) -> Tensor:
        """Return the evidence [S, S] in `image` [1, 3, S, S] for `target` over the mean class."""
        outputs: list[Tensor] = []

        def record_output(_: nn.Module, output: Tensor) -> Tensor:
            outputs.append(output.requires_grad_())
            return output.clone()  # A later layer may work in place.

        try:
            with torch.enable_grad(), _register_hooks([self.layer], record_output):
                logits = self.module(image.to(self.module.encoder.mean))[0]
                (gradient,) = torch.autograd.grad(logits[target] - logits.mean(), outputs[-1])
        except RuntimeError as error:
            raise SaliencyError(
                f"A heat map needs gradients through the encoder {self.module.encoder.spec.name} and the "
                f"head {self.module.head.name}: {error}"
            ) from error
        activations, gradients = map(self._reshape_to_map, (outputs[-1].detach()[0], gradient[0]))
        heatmap = (activations * gradients.mean((1, 2), keepdim=True)).sum(0).relu()
        if self.grid_size:  # Unlike pooling, attention weights the tokens unequally.
            heatmap = heatmap * gradients.norm(dim=0)
        return _upsample_heatmap(heatmap, image.shape[-1])

    def _reshape_to_map(self, values: Tensor) -> Tensor:
        """Return [C, H, W] from tokens [T, C], or from a map with its channels first or last."""
        if self.grid_size:
            return values[-self.grid_size[0] * self.grid_size[1] :].T.unflatten(1, self.grid_size)
        return values.permute(2, 0, 1) if values.shape[0] == values.shape[1] != values.shape[2] else values


@torch.no_grad()
def compute_attention_maps(encoder: Encoder, image: Tensor) -> dict[str, Tensor]:
    """Return each block's spatial gate, or a transformer's last class-token attention, as [S, S]."""
    network, size, maps = encoder.network, image.shape[-1], []
    if type(network) is VisionTransformer and network.has_class_token:
        attention: Any = network.blocks[-1].attn
        was_fused, attention.fused_attn = attention.fused_attn, False
        with _register_hooks([attention.attn_drop], lambda _, weights: maps.append(weights[0, :, 0].mean(0))):
            encoder(image.to(encoder.mean))
        attention.fused_attn = was_fused
        patches = maps[0][network.num_prefix_tokens :].view(network.patch_embed.grid_size)
        return {"attention": _upsample_heatmap(patches, size)}
    gates = [module.spatial_gate for module in network.modules() if isinstance(module, Attention)]
    with _register_hooks(gates, lambda _, gate: maps.append(gate[0, 0].sigmoid())):
        encoder(image.to(encoder.mean))
    return {f"attention {number}": _upsample_heatmap(gate, size) for number, gate in enumerate(maps, 1)}


def compute_total_variation(first: Tensor, second: Tensor) -> float:
    """Return the total variation distance of two heatmaps: the fraction of the mass that moved, 0 to 1."""
    first, second = ((heatmap + 1e-9) / (heatmap + 1e-9).sum() for heatmap in (first, second))
    return float((first - second).abs().sum() / 2)


@torch.no_grad()
def _select_target_layer(encoder: Encoder) -> nn.Module:
    """Return the last outermost module with the smallest output map of at least _MIN_FEATURE_MAP_SIZE."""
    depths = {module: name.count(".") for name, module in encoder.network.named_modules()}
    sizes: dict[nn.Module, int] = {}

    def record_size(module: nn.Module, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            sizes[module] = output.shape[2]

    def rank_module(module: nn.Module) -> tuple[bool, int, int]:
        excess = sizes[module] - _MIN_FEATURE_MAP_SIZE
        return excess < 0, abs(excess), depths[module]

    with _register_hooks(depths, record_size):
        encoder.extract_layers(encoder.mean.new_zeros(1, 3, encoder.spec.size, encoder.spec.size))
    if max(sizes.values(), default=1) == 1:
        raise SaliencyError(
            f"A heat map needs a layer with a feature map [N, C, H, W], and the encoder {encoder.spec.name} "
            "has none."
        )
    return min(reversed(sizes), key=rank_module)


def _upsample_heatmap(heatmap: Tensor, size: int) -> Tensor:
    """Return `heatmap` as [size, size] on the CPU, scaled to a maximum of 1."""
    heatmap = F.interpolate(heatmap[None, None].float(), (size, size), mode="bilinear")[0, 0].cpu()
    return heatmap / heatmap.max().clamp_min(1e-30)


@contextmanager
def _register_hooks(layers: Iterable[nn.Module], hook: Callable[[nn.Module, Any], Any]) -> Iterator[None]:
    with ExitStack() as handles:
        for layer in layers:
            handles.enter_context(layer.register_forward_hook(lambda module, _, output: hook(module, output)))
        yield

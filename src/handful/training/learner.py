"""An encoder with the losses of a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from handful._utils.hardware import Precision
from handful.encoders.backbones import Backbone
from handful.encoders.encoder import Encoder
from handful.encoders.factory import EncoderParts, create_encoder, prepare_for_training
from handful.encoders.files import load_encoder
from handful.errors import HandfulError
from handful.inference.torch_engine import select_encoder_precision
from handful.training.augmentation import Batch
from handful.training.compilation import MethodCompiler
from handful.training.losses import LOSSES, Loss, LossContext, LossInputs, create_loss
from handful.training.recipe import NetworkConfig, Recipe, Stage

LossSources = Mapping[str, Loss | type[Loss]]

_CPU = torch.device("cpu")
_RESERVED_NAMES = {"loss", "step", "stage", "seconds", "rate", "gradient_norm"}  # Other keys of a log row.


class Learner(nn.Module):
    def __init__(
        self,
        recipe: Recipe,
        classes: list[str],
        image_size: int,
        precision: Precision,
        encoder: Encoder | None = None,
        losses: LossSources | None = None,
        device: torch.device = _CPU,
    ) -> None:
        """Copies of `encoder` and `losses` take the place of those that the recipe names."""
        super().__init__()
        network = recipe.network
        self.is_pretrained = bool(encoder or network.init_checkpoint or network.pretrained)
        self.encoder, self.embedding_dim, branch = _create_encoder(network, classes, image_size, encoder)
        if network.concat_features and not (
            isinstance(self.encoder.network, Backbone) and len(self.encoder.network.last_stage) > 1
        ):
            raise HandfulError(
                "network.joined needs a last stage of several blocks, as in resnet12-quick, and no variances."
            )
        self.encoder.spec = replace(
            self.encoder.spec, flip_tta=network.flip_tta, concat_features=network.concat_features
        )
        self.encoder.requires_grad_(network.trainable != "nothing")
        for name in self.encoder.spec.frozen_parameters:
            self.backbone.get_parameter(name).requires_grad_(False)
        self.classes, self.precision, self.compiler = classes, precision, MethodCompiler()
        self.accepts_smaller_images = self._check_smaller_images()
        context = LossContext(
            self.embedding_dim,
            len(classes),
            image_size,
            self._compute_branch_dim(branch),
            self.is_pretrained,
            self.encoder,
            branch,
            device,
            select_encoder_precision(self.encoder, device) if precision != "float32" else precision,
        )
        self.losses: Any = nn.ModuleDict()
        for stage_name, stage in recipe.active_stages.items():
            self._add_losses(stage_name, stage, context, losses or {})
        self.to(device).train()
        self.encoder.train(network.trainable == "all")
        for module in (self.encoder, *self.branches):
            module.to(memory_format=self.encoder.memory_format)

    @property
    def backbone(self) -> Any:
        return self.encoder.network.backbone if self.encoder.spec.gaussian_dim else self.encoder.network

    @property
    def branches(self) -> list[nn.Module]:
        return [branch for loss in self.losses.values() if (branch := loss.get_branch()) is not None]

    def compile_methods(self) -> None:
        for name in ("embed", "_embed_with_branches"):
            setattr(self, name, self.compiler.wrap_method(getattr(self, name)))

    def embed(self, images: Tensor, feature_perturbation: Tensor | None = None) -> Tensor:
        with self._autocast(images):
            inputs = self._normalize(images)
            if feature_perturbation is None:
                return self.encoder.embed_normalized(inputs).float()
            return self.encoder.network(inputs, feature_perturbation).float()

    def embed_with_pairs(
        self, views: Tensor, pairs: dict[str, Tensor], feature_perturbation: Tensor | None = None
    ) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """Return the views' outputs and, for each loss in `pairs`, the features of the views and pairs."""
        if not pairs:
            return self.embed(views, feature_perturbation), {}
        images, view_count = torch.cat([views, *pairs.values()]), len(views)
        if feature_perturbation is not None:
            padding = feature_perturbation.new_zeros(
                len(images) - view_count, *feature_perturbation.shape[1:]
            )
            feature_perturbation = torch.cat([feature_perturbation, padding])
        branched_names = tuple(name for name in pairs if self.losses[name].get_branch() is not None)
        if branched_names:
            count = view_count if len(branched_names) == len(pairs) else len(images)
            outputs, features = self._embed_with_branches(images, feature_perturbation, count, branched_names)
        else:
            outputs, features = self.embed(images, feature_perturbation), {}
        view_outputs, paired_features, start = outputs[:view_count], {}, view_count
        for name, paired_images in pairs.items():
            rows = features[name] if name in features else outputs[:, : self.embedding_dim]
            paired_features[name] = rows[:view_count], rows[start : start + len(paired_images)]
            start += len(paired_images)
        return view_outputs, paired_features

    def forward(
        self, stage: Stage, batch: Batch, views: Tensor, feature_perturbation: Tensor | None
    ) -> dict[str, Tensor]:
        """Return `compute_losses` for all of the stage's losses. The views and pairs share one pass."""
        pairs, targets = {}, dict(batch.loss_targets)
        for name in stage.loss_weights:
            if self.losses[name].uses_pairs:
                pairs[name], targets[name] = self.losses[name].create_pairs(batch, stage)
                if pairs[name].shape != batch.images.shape:
                    raise HandfulError(
                        f"create_pairs of the loss '{name}' must return images of the shape "
                        f"{list(batch.images.shape)}, got {list(pairs[name].shape)}."
                    )
        outputs, features = self.embed_with_pairs(views, pairs, feature_perturbation)
        return self.compute_losses(stage, replace(batch, loss_targets=targets), outputs, features)

    @torch.no_grad()
    def add_targets(self, stage: Stage, batch: Batch) -> Batch:
        targets = {name: self.losses[name].compute_targets(batch) for name in stage.loss_weights}
        return replace(batch, loss_targets=targets)

    def compute_losses(
        self,
        stage: Stage,
        batch: Batch,
        outputs: Tensor,
        paired_features: dict[str, tuple[Tensor, Tensor]] | None = None,
    ) -> dict[str, Tensor]:
        """Return the weighted `loss`, and each loss averaged over the views.

        Without `paired_features`, as in an attack, the losses that use pairs are left out.
        """
        batch_size, weights, values = len(batch.images), stage.loss_weights, {}
        views = [LossInputs(batch, rows, self.embedding_dim) for rows in outputs.split(batch_size)]
        for name in weights:
            loss, view_values = self.losses[name], []
            if loss.uses_pairs and not paired_features:
                continue
            features, paired = (paired_features or {}).get(name, (None, None))
            for index, inputs in enumerate(views):  # The losses share each view, for its cached samples.
                inputs.targets, inputs.paired_features = batch.loss_targets.get(name), paired
                inputs.features = None if features is None else features.split(batch_size)[index]
                view_values.append(value := loss(inputs))
                if not (torch.is_tensor(value) and value.numel() == 1):
                    actual = f"the shape {list(value.shape)}" if torch.is_tensor(value) else repr(value)
                    raise HandfulError(f"The loss '{name}' must return a scalar tensor, got {actual}.")
            values[name] = torch.stack(view_values).mean()
        return {
            "loss": torch.stack([weights[name] * value for name, value in values.items()]).sum(),
            **values,
        }

    def _add_losses(self, stage_name: str, stage: Stage, context: LossContext, sources: LossSources) -> None:
        if stage.attack == "features" and not isinstance(self.backbone, Backbone):
            raise HandfulError(f"stages.{stage_name}.attack = 'features' needs a built-in backbone.")
        for name, weight in stage.losses.items():
            source = sources.get(name) or LOSSES.require(name)
            if not weight:
                continue
            if name not in self.losses:
                if name in _RESERVED_NAMES or "." in name or hasattr(self.losses, name):
                    raise HandfulError(
                        f"A loss cannot have the name '{name}', which is reserved or has a dot."
                    )
                self.losses[name] = create_loss(source, context)
            loss = self.losses[name]
            if loss.requires_episodes and stage.sampler != "episodes":
                raise HandfulError(f"The loss '{name}' needs stages.{stage_name}.sampler = 'episodes'.")
            if loss.requires_variance and not self.encoder.spec.gaussian_dim:
                raise HandfulError(f"The loss '{name}' needs network.gaussian = true.")
            loss.check_stage(stage)
        if "attacked" in stage.views and all(self.losses[name].uses_pairs for name in stage.loss_weights):
            raise HandfulError(
                f"In stages.{stage_name}, an attack needs a loss besides {', '.join(stage.loss_weights)}."
            )

    @torch.no_grad()
    def _check_smaller_images(self) -> bool:
        size = self.encoder.spec.size
        try:
            full, half = (self.encoder.network(torch.zeros(1, 3, side, side)) for side in (size, size // 2))
        except Exception:  # A user's network may raise any type.
            return False
        return full.shape == half.shape

    @torch.no_grad()
    def _compute_branch_dim(self, branch: nn.Module | None) -> int:
        if branch is None:
            return self.embedding_dim
        size = self.encoder.spec.size
        return branch.eval()(self.backbone.forward_trunk(torch.zeros(1, 3, size, size))).shape[1]

    def _autocast(self, images: Tensor) -> torch.autocast:
        """Return the context for the networks. The losses run in float32."""
        return torch.autocast(images.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def _normalize(self, images: Tensor) -> Tensor:
        return self.encoder.normalize(images).contiguous(memory_format=self.encoder.memory_format)

    def _embed_with_branches(
        self, images: Tensor, feature_perturbation: Tensor | None, count: int, loss_names: tuple[str, ...]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the trunk and the branches on all images, and the last stage on the first `count`."""
        with self._autocast(images):
            maps = self.backbone.forward_trunk(self._normalize(images), feature_perturbation)
            outputs = self.backbone.forward_last_stage(maps[:count])
            if self.encoder.spec.gaussian_dim:
                outputs = self.encoder.network.compute_gaussians(outputs)
            return outputs.float(), {
                name: self.losses[name].get_branch()(maps).float() for name in loss_names
            }


def _create_encoder(
    network: NetworkConfig, classes: list[str], image_size: int, initial_encoder: Encoder | None
) -> EncoderParts:
    if initial_encoder is None and network.init_checkpoint:
        initial_encoder = load_encoder(network.init_checkpoint)
    if initial_encoder is None:
        options = (network.attention, network.gaussian, network.pretrained, network.branch)
        return create_encoder(network.backbone, image_size, classes, *options)
    if initial_encoder.spec.size != image_size:
        raise HandfulError(
            f"The initial encoder takes {initial_encoder.spec.size} pixels, but the run has {image_size}. "
            "Set network.size to the encoder's size."
        )
    return prepare_for_training(initial_encoder, classes, network.gaussian, network.branch)

"""The interface of a loss, the built-in losses, and their registry."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful._utils.hardware import Precision
from handful.datasets.dataset import UNLABELLED
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.heads.base import Support, compute_squared_distances, normalize_vectors
from handful.heads.gaussians import (
    Gaussians,
    compute_bhattacharyya,
    compute_class_gaussians,
    compute_kl_divergence,
    compute_log_density,
    compute_squared_wasserstein,
)
from handful.inference.packing import copy_for_inference
from handful.perturbations.warps import COEFFICIENT_NAMES, warp_images
from handful.plugins import Registry
from handful.training.augmentation import Batch
from handful.training.recipe import Stage

_DECODER_MAP_SIZE = 4


@dataclass(frozen=True)
class LossContext:
    """What [`Loss.setup`][handful.Loss.setup] knows about the run.

    Attributes:
        embedding_dim: The dimension of an embedding, without any log-variances.
        class_count: The number of training classes.
        image_size: The side of the encoder's input, in pixels.
        branch_dim: The dimension of the features of `create_branch`, or else `embedding_dim`.
        is_pretrained: Whether the encoder starts from given weights, and not from new random ones.

    Example:
        ```python
        def setup(self, context):
            self.teacher, self.branch = context.create_teacher(), context.create_branch()
            self.decoder = nn.Linear(2 * context.branch_dim, context.class_count)
        ```
    """

    embedding_dim: int
    class_count: int
    image_size: int
    branch_dim: int = 0
    is_pretrained: bool = False
    _encoder: Encoder | None = field(default=None, repr=False)
    _branch: nn.Module | None = field(default=None, repr=False)
    _device: torch.device = field(default=torch.device("cpu"), repr=False)
    _teacher_precision: Precision = field(default="float32", repr=False)

    def create_teacher(self) -> Callable[[Tensor], Tensor]:
        """Return the encoder before training, as a function from images to `[N, embedding_dim]`.

        It is not a module, so it is neither trained nor saved with the loss.
        """
        assert self._encoder
        teacher = copy_for_inference(copy.deepcopy(self._encoder), self._device, self._teacher_precision)
        embedding_dim = self.embedding_dim
        return lambda images: teacher(images)[:, :embedding_dim]

    def create_branch(self) -> nn.Module | None:
        """Return a copy of the backbone's last stage, or None where `network.branch` is `shared`."""
        return copy.deepcopy(self._branch)


@dataclass
class LossInputs:
    """One view (clean, noisy, attacked or warped) of a step's N images, after the encoder.

    Attributes:
        batch: The [`Batch`][handful.Batch] that the view was made from.
        outputs: The encoder's float32 output: `embeddings`, then any log-variances.
        embedding_dim: D, the dimension of `embeddings`.
        targets: What this loss's `compute_targets` or `create_pairs` returned.
        features: For a loss with `create_pairs`, this view's `[N, branch_dim]` features.
        paired_features: Likewise, those of the paired images.

    Example:
        ```python
        def forward(self, inputs):
            logits = -torch.cdist(inputs.queries, inputs.support.means[0], p=1)
            return F.cross_entropy(logits, inputs.query_labels)
        ```
    """

    batch: Batch
    outputs: Tensor
    embedding_dim: int
    targets: Any = None
    features: Any = None
    paired_features: Any = None

    @property
    def embeddings(self) -> Tensor:
        """`[N, D]`. Under `network.gaussian`, the means."""
        return self.outputs[:, : self.embedding_dim]

    @property
    def images(self) -> Tensor:
        """`[N, 3, size, size]` in [0, 1]: the augmented images, without this view's noise or attack."""
        return self.batch.images

    @property
    def labels(self) -> Tensor:
        """`[N]`, indices into all training classes, or -1 for an unlabelled image."""
        return self.batch.labels

    @property
    def support(self) -> Support:
        """The episode's support as a head takes it: `embeddings` `[1, S, D]` and `means` `[1, way, D]`."""
        return self.select_support(self.embeddings)

    @property
    def queries(self) -> Tensor:
        """`[Q, D]`, the embeddings of the episode's queries."""
        return self.select_queries(self.embeddings)

    @property
    def query_labels(self) -> Tensor:
        """`[Q]`, indices into the episode's classes."""
        return self.batch.query_labels

    @cached_property
    def gaussians(self) -> Gaussians:
        """The means and variances `[N, D]`, under `network.gaussian`."""
        return Gaussians.unpack(self.outputs)

    @cached_property
    def latents(self) -> Tensor:
        """`[N, D]`, one sample from each of `gaussians`, which all losses share."""
        return self.gaussians.sample()

    @cached_property
    def class_gaussians(self) -> Gaussians:
        """`[1, way, D]`, from this view's support."""
        return compute_class_gaussians(self.select_support(self.outputs))

    def select_support(self, rows: Tensor) -> Support:
        """Return the support's part of `rows`, as `support` does for the embeddings.

        Args:
            rows: `[N, dim]`, such as a projection of the embeddings.

        Example:
            ```python
            class_means = inputs.select_support(self.projection(inputs.embeddings)).means[0]
            ```
        """
        labels = self.batch.support_labels
        if not len(labels):
            raise HandfulError("A loss that reads the support needs the stage's sampler = 'episodes'.")
        return Support.from_labels(rows[None, : len(labels)], labels)

    def select_queries(self, rows: Tensor) -> Tensor:
        """Return the queries' part of `rows`, `[Q, dim]`.

        Args:
            rows: `[N, dim]`, such as a projection of the embeddings.

        Example:
            ```python
            queries = inputs.select_queries(self.projection(inputs.embeddings))
            ```
        """
        return rows[len(self.batch.support_labels) :]

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy. Under mixup, an image has the targets of both of its sources.

        Args:
            logits: `[N, classes]`.
            targets: `[N]`, class indices. A target of -1 adds nothing.

        Example:
            ```python
            return inputs.cross_entropy(self.classifier(inputs.embeddings), inputs.labels)
            ```
        """
        losses = F.cross_entropy(logits, targets, ignore_index=UNLABELLED, reduction="none")
        if self.batch.mixup_weights is not None:
            mixed = F.cross_entropy(logits, targets.roll(1), ignore_index=UNLABELLED, reduction="none")
            losses = losses.lerp(mixed, self.batch.mixup_weights)
        return losses.mean()


class Loss(nn.Module):
    """A training loss. A stage weights it by name, and averages it over its views.

    A subclass implements `forward`, from [`LossInputs`][handful.LossInputs] to a scalar. Its `__init__`, if
    any, takes hyperparameters. Its parameters are trained and saved with the encoder's. State that changes
    from step to step belongs in buffers, so that checkpoints hold it. Attacks call `forward` too.

    Attributes:
        name: Its key in recipes and logs. The default is the name of the class.
        requires_episodes: Whether it reads the support and the queries.
        requires_variance: Whether it needs `network.gaussian`.

    Example:
        ```python
        class CenterLoss(handful.Loss):
            def setup(self, context):
                self.centers = nn.Parameter(torch.zeros(context.class_count, context.embedding_dim))

            def forward(self, inputs):
                return (inputs.embeddings - self.centers[inputs.labels]).square().mean()


        handful.train(recipe, dataset, losses=[CenterLoss()])
        ```
    """

    name: ClassVar[str]
    requires_episodes: ClassVar[bool] = False
    requires_variance: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def setup(self, context: LossContext) -> None:
        """Create the modules that depend on the run. It is called once, under the run's seed.

        Args:
            context: The run's dimensions, a [`LossContext`][handful.LossContext].
        """

    def check_stage(self, stage: Stage) -> None:
        """Raise a `HandfulError` if a stage lacks a setting that this loss needs.

        Args:
            stage: The settings of a stage that weights this loss.

        Example:
            ```python
            def check_stage(self, stage):
                if stage.mixup:
                    raise handful.HandfulError(f"This loss needs mixup = 0, got {stage.mixup}.")
            ```
        """

    def compute_targets(self, batch: Batch) -> Tensor | None:
        """Return `inputs.targets`. It is called for each batch, without gradients and before any attack.

        Args:
            batch: The step's [`Batch`][handful.Batch].

        Example:
            ```python
            def compute_targets(self, batch):
                return self.teacher(batch.images)  # From context.create_teacher().
            ```
        """
        return None

    def create_pairs(self, batch: Batch, stage: Stage) -> tuple[Tensor, Tensor | None]:
        """Return a second image for each of `batch.images`, in the same shape, and `inputs.targets`.

        They share the views' forward pass, and reach only this loss, as `inputs.paired_features`. Attacks
        leave out a loss that implements this method.

        Args:
            batch: The step's [`Batch`][handful.Batch].
            stage: The settings of the current stage.

        Example:
            ```python
            class FlipConsistencyLoss(handful.Loss):
                def create_pairs(self, batch, stage):
                    return batch.images.flip(3), None

                def forward(self, inputs):
                    return F.mse_loss(inputs.features, inputs.paired_features)
            ```
        """
        raise NotImplementedError

    def get_branch(self) -> nn.Module | None:
        """Return the module that computes `inputs.features` and `inputs.paired_features` from the trunk.

        With None, they are the embeddings.

        Example:
            ```python
            def get_branch(self):
                return self.branch  # From context.create_branch().
            ```
        """
        return None

    @property
    def uses_pairs(self) -> bool:
        return type(self).create_pairs is not Loss.create_pairs


class ClassificationLoss(Loss):
    """Cross-entropy over all training classes, from a cosine classifier with a learnt scale."""

    name = "classes"

    def setup(self, context: LossContext) -> None:
        weights = torch.randn(context.class_count, context.embedding_dim)
        self.weights = nn.Parameter(weights / math.sqrt(context.embedding_dim))
        self.log_scale = nn.Parameter(torch.tensor(10.0).log())

    def forward(self, inputs: LossInputs) -> Tensor:
        scaled = self.log_scale.exp() * normalize_vectors(inputs.embeddings)
        return inputs.cross_entropy(scaled @ normalize_vectors(self.weights).T, inputs.labels)


class RotationLoss(Loss):
    """Cross-entropy over each image's number of quarter turns (Gidaris et al., 2019)."""

    name = "rotation"

    def setup(self, context: LossContext) -> None:
        self.decoder = nn.Linear(context.embedding_dim, 4)

    def check_stage(self, stage: Stage) -> None:
        if not stage.rotation_probability:
            raise HandfulError("The loss 'rotation' needs turned above 0 in its stage.")

    def compute_targets(self, batch: Batch) -> Tensor | None:
        return batch.rotations

    def forward(self, inputs: LossInputs) -> Tensor:
        return inputs.cross_entropy(self.decoder(inputs.embeddings), inputs.targets)


class DistillationLoss(Loss):
    """The squared distance to the clean image's embedding before training, both normalised."""

    name = "anchor"

    def setup(self, context: LossContext) -> None:
        if not context.is_pretrained:
            raise HandfulError("The loss 'anchor' needs network.start, or network.pretrained = true.")
        self.teacher = context.create_teacher()

    def compute_targets(self, batch: Batch) -> Tensor:
        return self.teacher(batch.images)

    def forward(self, inputs: LossInputs) -> Tensor:
        return (
            (normalize_vectors(inputs.embeddings) - normalize_vectors(inputs.targets)).square().sum(1).mean()
        )


class WarpLoss(Loss):
    """FLAT's loss: the squared error of a warp's standardised coefficients, from one linear layer."""

    name = "warp"

    def setup(self, context: LossContext) -> None:
        self.stage = context.create_branch()
        self.decoder = nn.Linear(2 * context.branch_dim, len(COEFFICIENT_NAMES))

    def get_branch(self) -> nn.Module | None:
        return self.stage

    def create_pairs(self, batch: Batch, stage: Stage) -> tuple[Tensor, Tensor]:
        homographies = stage.warps.sample(len(batch.images)).to(batch.images.device)
        return warp_images(batch.images, homographies), stage.warps.compute_targets(homographies)

    def decode(self, features: Tensor, warped_features: Tensor) -> Tensor:
        return self.decoder(torch.cat([features, warped_features], 1))

    def forward(self, inputs: LossInputs) -> Tensor:
        return F.mse_loss(self.decode(inputs.features, inputs.paired_features), inputs.targets)


class ReconstructionLoss(Loss):
    """The mean absolute error of the clean image, decoded from the sampled latent."""

    name, requires_variance = "reconstruction", True

    def setup(self, context: LossContext) -> None:
        level_count = round(math.log2(context.image_size / _DECODER_MAP_SIZE))
        channels = [max(8, 64 >> level) for level in range(level_count)]
        layers: list[nn.Module] = [
            nn.Linear(context.embedding_dim, channels[0] * _DECODER_MAP_SIZE**2),
            nn.Unflatten(1, (channels[0], _DECODER_MAP_SIZE, _DECODER_MAP_SIZE)),
        ]
        for in_channels, out_channels in zip(channels, [*channels[1:], 3], strict=True):
            layers += [nn.ReLU(), nn.Conv2d(in_channels, 4 * out_channels, 3, padding=1), nn.PixelShuffle(2)]
        self.decoder = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def decode(self, latents: Tensor, image_size: int) -> Tensor:
        return F.interpolate(self.decoder(latents), image_size, mode="bilinear").sigmoid()

    def forward(self, inputs: LossInputs) -> Tensor:
        return F.l1_loss(self.decode(inputs.latents, inputs.images.shape[-1]), inputs.images)


class PrototypeLoss(Loss):
    """Cross-entropy of the queries, over `compute_scores` times a learnt scale."""

    name, requires_episodes, initial_scale = "prototype", True, 4

    def setup(self, context: LossContext) -> None:
        self.log_scale = nn.Parameter(
            torch.tensor(self.initial_scale / math.sqrt(context.embedding_dim)).log()
        )

    def compute_scores(self, inputs: LossInputs) -> Tensor:
        return -compute_squared_distances(inputs.queries[None], inputs.support.means)[0]

    def forward(self, inputs: LossInputs) -> Tensor:
        return F.cross_entropy(self.log_scale.exp() * self.compute_scores(inputs), inputs.query_labels)


class DensityLoss(PrototypeLoss):
    name, requires_variance, initial_scale = "density", True, 2

    def compute_scores(self, inputs: LossInputs) -> Tensor:
        return compute_log_density(inputs.select_queries(inputs.latents)[:, None], inputs.class_gaussians)


class HellingerLoss(PrototypeLoss):
    name, requires_variance, initial_scale = "hellinger", True, 16

    def compute_scores(self, inputs: LossInputs) -> Tensor:
        return -compute_bhattacharyya(_select_query_gaussians(inputs), inputs.class_gaussians)


class KlLoss(PrototypeLoss):
    name, requires_variance = "kl", True

    def compute_scores(self, inputs: LossInputs) -> Tensor:
        return -compute_kl_divergence(_select_query_gaussians(inputs), inputs.class_gaussians)


class PrintedHellingerLoss(Loss):
    """The similarity loss as the paper prints it, with logits of -H, for comparison."""

    name, requires_episodes, requires_variance = "hellinger-printed", True, True

    def forward(self, inputs: LossInputs) -> Tensor:
        squared = -(-compute_bhattacharyya(_select_query_gaussians(inputs), inputs.class_gaussians)).expm1()
        return F.cross_entropy(-squared.clamp_min(1e-12).sqrt(), inputs.query_labels)


class PriorLoss(Loss):
    """`factor` times the distance to the standard normal, averaged over the dimensions."""

    name, requires_variance, factor = "prior", True, 2
    compute_distance: Any = staticmethod(compute_bhattacharyya)

    def forward(self, inputs: LossInputs) -> Tensor:
        standard = Gaussians(inputs.outputs.new_zeros(1), inputs.outputs.new_ones(1))
        return self.factor * self.compute_distance(inputs.gaussians, standard).mean() / inputs.embedding_dim


class KlPriorLoss(PriorLoss):
    name, factor, compute_distance = "prior-kl", 1, staticmethod(compute_kl_divergence)


class WassersteinPriorLoss(PriorLoss):
    name, factor, compute_distance = "prior-wasserstein", 1, staticmethod(compute_squared_wasserstein)


def _select_query_gaussians(inputs: LossInputs) -> Gaussians:
    return Gaussians.unpack(inputs.select_queries(inputs.outputs)[:, None])


_BUILT_IN_LOSSES: tuple[type[Loss], ...] = (
    *(ClassificationLoss, RotationLoss, DistillationLoss, WarpLoss, ReconstructionLoss),
    *(PrototypeLoss, DensityLoss, HellingerLoss, PrintedHellingerLoss, KlLoss),
    *(PriorLoss, KlPriorLoss, WassersteinPriorLoss),
)
LOSSES: Registry[type[Loss]] = Registry("loss", {loss.name: loss for loss in _BUILT_IN_LOSSES})


def register_loss(loss: Any = None, /, *, name: str | None = None) -> Any:
    """Register a [`Loss`][handful.Loss] subclass under a name, for the `losses` of a recipe's stages.

    Use it as `@register_loss` or `@register_loss("name")`.

    Args:
        loss: The class. It is called without arguments.
        name: The default is the class's `name` attribute.

    Example:
        ```python
        @handful.register_loss("norm")
        class NormLoss(handful.Loss):
            def forward(self, inputs):
                return inputs.embeddings.square().mean()


        recipe = handful.load_recipe("protonet", {"stages.episodes.losses.norm": 0.1})
        ```
    """
    return LOSSES.register(loss, name, _prepare_loss)


def create_loss(source: Loss | type[Loss], context: LossContext) -> Loss:
    """Return a new loss from a class, or a copy of an instance, after its `setup`."""
    if isinstance(source, Loss):
        loss = copy.deepcopy(source)
    else:
        try:
            loss = source()
        except TypeError as error:
            raise HandfulError(
                f"The loss '{source.name}' cannot be built without arguments: {error}. Give them defaults, "
                "and create the modules that depend on the run in setup(self, context)."
            ) from error
    loss.setup(context)
    return loss


def check_loss(source: Any) -> None:
    if not issubclass(source if isinstance(source, type) else type(source), Loss):
        raise HandfulError(f"A loss must subclass handful.Loss, got {source!r}.")


def _prepare_loss(loss_class: Any, name: str) -> type[Loss]:
    check_loss(loss_class)
    if not isinstance(loss_class, type) or loss_class in _BUILT_IN_LOSSES:
        raise HandfulError(f"register_loss takes your own subclass of handful.Loss, got {loss_class!r}.")
    loss_class.name = name  # type: ignore[attr-defined]
    return loss_class

"""The settings of a training run. Each alias is the released key in recipe files and checkpoints."""

import dataclasses
from dataclasses import field, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool
from pydantic.dataclasses import dataclass

from handful._utils.formatting import parse_number
from handful.errors import HandfulError
from handful.perturbations.warps import WarpConfig
from handful.schema import Branch, get_adapter

_CONFIG = ConfigDict(extra="forbid", validate_by_name=True, defer_build=True)
_FINETUNING_OPTIMIZER = {"rate": 2e-5, "schedule": "one-cycle", "new_layers": 10}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise HandfulError(message)


def _check_epsilon(epsilon: float) -> float:
    _require(epsilon <= 1, f"epsilon is on pixels in [0, 1], as in 8/255, got {epsilon:g}")
    return epsilon


def _parse_fraction(value: Any) -> Any:
    return parse_number(value) if isinstance(value, str) else value


def _split_list(value: Any) -> Any:
    """Accept `[clean,noisy]`, whose quotes a shell has removed."""
    return [item.strip() for item in value.strip("[]").split(",")] if isinstance(value, str) else value


def _add_finetuning_defaults(value: Any) -> Any:
    return _FINETUNING_OPTIMIZER | value if isinstance(value, dict) else value


Count = Annotated[int, Field(strict=True, ge=0)]
Number = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False), BeforeValidator(_parse_fraction)]
Positive = Annotated[Number, Field(gt=0)]
Proportion = Annotated[Number, Field(le=1)]
View = Literal["clean", "noisy", "attacked", "warped"]


@dataclass(frozen=True, config=_CONFIG)
class NetworkConfig:
    backbone: str = "resnet12-narrow"  # A built-in or registered backbone, or a timm model.
    attention: StrictBool = False
    gaussian: StrictBool = False
    pretrained: StrictBool = False
    size: Count = 0  # 0 takes the data set's own, or 84.
    branch: Branch = "shared"
    init_checkpoint: Annotated[str, Field(alias="start")] = ""  # An encoder file, in place of `backbone`.
    # "weights" freezes the batch-norm statistics.
    trainable: Annotated[Literal["all", "weights", "nothing"], Field(alias="learns")] = "all"
    # These two apply at inference only. See EncoderSpec.
    flip_tta: Annotated[StrictBool, Field(alias="mirrored")] = False
    concat_features: Annotated[StrictBool, Field(alias="joined")] = False

    def __post_init__(self) -> None:
        _require(self.size == 0 or 16 <= self.size <= 2048, f"size must be from 16 to 2048, got {self.size}")


@dataclass(frozen=True, config=_CONFIG)
class Optimiser:
    """The optimiser's settings. Its name and its aliases as keywords are released, through `Finetuning`."""

    name: Literal["adamw", "sgd", "muon"] = "adamw"
    learning_rate: Annotated[Positive, Field(alias="rate")] = 1e-3
    weight_decay: Number = 0.0
    schedule: Literal["constant", "one-cycle", "tenths"] = "constant"
    # The fraction of the run after which "tenths" divides the learning rate by ten.
    decay_interval: Annotated[Positive, Field(alias="every")] = 1 / 3
    lr_multiplier: Annotated[Positive, Field(alias="new_layers")] = 1.0  # For randomly initialised weights.
    depth_decay: Positive = 1.0  # The multiplier for a backbone's last weights. Its first have 1.
    max_grad_norm: Annotated[Number, Field(alias="clip")] = 0.0  # 0 disables clipping.


@dataclass(frozen=True, config=_CONFIG)
class StageWarps(WarpConfig):
    scale: Number = WarpConfig.scale
    turns: StrictBool = WarpConfig.turns
    shift: Number = WarpConfig.shift


@dataclass(frozen=True, config=_CONFIG)
class Stage:
    """The sampler, augmentation, views and weighted losses of a range of steps."""

    losses: dict[str, Number] = field(default_factory=dict)
    step_fraction: Annotated[Number, Field(alias="share")] = 1.0  # Relative to the other stages.
    sampler: Literal["batches", "balanced", "episodes"] = "batches"
    batch_size: Annotated[Count, Field(alias="batch", ge=2)] = 100
    way: Annotated[Count, Field(ge=2)] = 5
    shot: Annotated[Count, Field(ge=1)] = 5
    queries: Annotated[Count, Field(ge=1)] = 10
    resolution_scale: Annotated[Positive, Field(alias="zoom", le=1)] = 1.0
    max_shift: Annotated[Proportion, Field(alias="crop")] = 0.125  # As a fraction of the image size.
    flip: StrictBool = True
    jitter: Proportion = 0.0  # Of brightness, contrast and saturation.
    # The largest fraction by which a crop's side is shorter than the image's.
    crop_scale: Annotated[Number, Field(alias="magnify", lt=1)] = 0.0
    rotation_probability: Annotated[Proportion, Field(alias="turned")] = 0.0
    mixup: Annotated[Number, Field(lt=1)] = 0.0  # The largest weight of the second image.
    views: Annotated[list[View], BeforeValidator(_split_list)] = field(default_factory=lambda: ["clean"])
    noise_std: Annotated[Proportion, Field(alias="noise")] = 0.05
    attack: Literal["fgsm", "pgd", "features"] = "fgsm"
    epsilon: Number = 0.05
    attack_steps: Annotated[Count, Field(ge=1)] = 7
    random_start: StrictBool = False
    epsilon_warmup: Annotated[Proportion, Field(alias="ramp")] = 0.0  # As a fraction of the stage.
    # The fraction of the images that get noise before they are attacked.
    noisy_attack_fraction: Annotated[Proportion, Field(alias="noisy_attacks")] = 0.0
    # The steps between checks for catastrophic overfitting to FGSM. 0 disables them.
    overfitting_check_interval: Annotated[Count, Field(alias="guard")] = 0
    warps: StageWarps = field(default_factory=StageWarps)

    def __post_init__(self) -> None:
        _require(self.loss_weights, f"losses needs a weight above 0, got {self.losses}")
        _require(
            len(set(self.views)) == len(self.views) > 0,
            f"views needs at least one view, each once, got {self.views}",
        )
        _require(
            not self.overfitting_check_interval or ("attacked" in self.views and self.attack == "fgsm"),
            f"guard needs a view that is attacked by fgsm, got views = {self.views}, attack = {self.attack}",
        )
        _require(
            not (self.mixup and self.sampler == "episodes"),
            f"mixup does not go with episodes, got mixup = {self.mixup:g}",
        )
        if self.attack != "features":
            _check_epsilon(self.epsilon)

    @property
    def loss_weights(self) -> dict[str, float]:
        return {name: weight for name, weight in self.losses.items() if weight}

    def compute_epsilon(self, step: int, step_count: int) -> float:
        """Return epsilon after its warm-up, at `step` of the stage's `step_count`."""
        return self.epsilon * min(1, (step + 1) / max(1, self.epsilon_warmup * step_count))

    def with_pgd(self) -> "Stage":
        return replace(self, attack="pgd", overfitting_check_interval=0)


@dataclass(frozen=True, config=_CONFIG)
class ValidationConfig:
    count: Count = 4  # Evenly spaced over the last stage. 0 keeps the final weights.
    head: str = "hellinger"
    shot: Annotated[Count, Field(ge=1)] = 5
    episodes: Annotated[Count, Field(ge=1)] = 300
    # Above 0, the score is the mean of the clean accuracy and the accuracy under PGD.
    epsilon: Annotated[Number, AfterValidator(_check_epsilon)] = 0.0


@dataclasses.dataclass(frozen=True)
class Finetuning:
    """The settings of FLAT's second stage, which tunes an encoder on the examples of novel classes.

    Args:
        steps: The number of optimiser steps.
        epochs: Above 0, it takes the place of `steps`.
        batch: The batch size.
        optimiser: A `handful.training.recipe.Optimiser`, which has the keys of a recipe's `optimiser`.
        flip: Whether to mirror images at random. A mirror image may belong to another class.
        frozen: Whether only the classifier learns.
        imprint: Whether the novel classes' weights start as their mean embeddings, or else at random.

    Example:
        ```python
        model = handful.Classifier(finetune=handful.Finetuning(steps=100, flip=True)).fit("photos/")
        ```
    """

    __pydantic_config__ = _CONFIG

    steps: Count = 30
    epochs: Number = 0.0
    batch: Count = 16
    optimiser: Annotated[Optimiser, BeforeValidator(_add_finetuning_defaults)] = field(
        default_factory=lambda: Optimiser(**_add_finetuning_defaults({}))
    )
    flip: StrictBool = False
    frozen: StrictBool = False
    imprint: StrictBool = True

    def __post_init__(self) -> None:
        _require(
            self.steps >= 1 and self.batch >= 2,
            f"steps must be at least 1 and batch at least 2, got {self.steps} and {self.batch}",
        )

    def build_recipe(self, image_size: int) -> "Recipe":
        network = NetworkConfig(size=image_size, trainable="nothing" if self.frozen else "weights")
        stage = Stage({"classes": 1}, sampler="balanced", batch_size=int(self.batch), flip=bool(self.flip))
        return Recipe(
            int(self.steps), self.epochs, network=network, optimizer=self.optimiser, stages={"classes": stage}
        )


@dataclass(frozen=True, config=_CONFIG)
class Recipe:
    """The network, the optimiser and the stages of a run."""

    steps: Annotated[Count, Field(ge=1)] = 6500
    epochs: Number = 0.0  # Above 0, it sets the steps, by the first stage's batch size.
    train_split: Annotated[Literal["train", "train+val", "all", "first-half"], Field(alias="base")] = "train"
    network: NetworkConfig = field(default_factory=NetworkConfig)
    optimizer: Annotated[Optimiser, Field(alias="optimiser")] = field(default_factory=Optimiser)
    stages: dict[str, Stage] = field(default_factory=dict)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    finetune: Finetuning = field(default_factory=Finetuning)
    compile: Literal["auto", "always", "never"] = "auto"

    def __post_init__(self) -> None:
        _require(self.active_stages, "stages needs a stage with a share above 0")
        _require(
            self.train_split == "train" or not self.validation.count,
            f"base = '{self.train_split}' needs validation.count = 0, got {self.validation.count}",
        )

    @property
    def active_stages(self) -> dict[str, Stage]:
        return {name: stage for name, stage in self.stages.items() if stage.step_fraction}

    def count_steps(self, image_count: int) -> int:
        """Return the length of a run in which each process trains on `image_count` images."""
        batch_size = next(iter(self.active_stages.values())).batch_size
        return max(1, round(self.epochs * max(1, image_count / batch_size))) if self.epochs else self.steps

    def compute_stage_ranges(self, step_count: int) -> dict[str, range]:
        """Return the steps of each stage in a run of `step_count`. The last stage has at least one."""
        stages = self.active_stages
        total, cumulative, start = sum(stage.step_fraction for stage in stages.values()), 0.0, 0
        ranges: dict[str, range] = {}
        for name, stage in stages.items():
            cumulative += stage.step_fraction
            is_last = len(ranges) == len(stages) - 1
            stop = step_count if is_last else min(round(step_count * cumulative / total), step_count - 1)
            ranges[name], start = range(start, stop), stop
        return ranges


def dump_config(config: Recipe | Finetuning) -> dict[str, Any]:
    """Return the settings that `train` or fine-tuning reads, under their released keys."""
    adapter = get_adapter(type(config))
    return adapter.dump_python(config, by_alias=True, exclude={"finetune"}, warnings=False)

"""The settings with which `fit` tunes an encoder: `finetune` or `robust`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from handful.errors import HandfulError
from handful.training.recipe import Finetuning, Recipe
from handful.training.recipe_files import load_recipe, parse_overrides

_MAX_EPSILON = 32 / 255


@dataclass(frozen=True)
class AdversarialTrainingConfig:
    recipe: Recipe
    minutes: float | None = None  # In place of the recipe's steps.

    @property
    def epsilon(self) -> float:
        (stage,) = self.recipe.active_stages.values()
        return stage.epsilon if "attacked" in stage.views else 0.0

    @property
    def default_encoder_size(self) -> int:
        """The default encoder sees smaller images, which gives it several times the steps."""
        return self.recipe.network.size

    def build_recipe(self, image_size: int) -> Recipe:
        return replace(self.recipe, network=replace(self.recipe.network, size=image_size))


TuningConfig: TypeAlias = Finetuning | AdversarialTrainingConfig


def build_tuning_config(
    finetune: bool | Finetuning = False,
    robust: bool = False,
    epsilon: float | None = None,
    minutes: float | None = None,
    overrides: Sequence[str] = (),
) -> TuningConfig | None:
    """Return the settings for the options that the command line and `Classifier` share."""
    if not robust:
        if epsilon is not None or minutes is not None:
            raise HandfulError("`epsilon` and `minutes` go with `robust=True`.")
        if isinstance(finetune, Finetuning):
            return finetune
        for key, _ in parse_overrides(overrides):
            if not (finetune and key.startswith("finetune.")):
                raise HandfulError(
                    f"Here `set` goes with `finetune`, and takes keys like finetune.steps, got {key}."
                )
        return load_recipe("flat", overrides).finetune if finetune else None
    if finetune:
        raise HandfulError("Choose `robust` or `finetune`, not both. Each tunes the encoder in its own way.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise HandfulError(f"`minutes` must be above 0, got {minutes:g}.")
    values = {}
    if epsilon is not None:
        if not 0 < epsilon <= _MAX_EPSILON:
            raise HandfulError(
                f"`epsilon` must be above 0 and at most 32/255, got {epsilon:g}. "
                "Pixels run from 0 to 1: write 2/255 for 2 grey levels."
            )
        values["stages.attacked.epsilon"] = float(epsilon)
    return AdversarialTrainingConfig(load_recipe("robust-fit", [*overrides, values]), minutes)


def count_sampled_images(config: TuningConfig, example_count: int, size: int) -> int:
    """Return how many images all steps of the tuning draw together."""
    recipe = config.build_recipe(size)
    (stage,) = recipe.active_stages.values()
    return recipe.count_steps(example_count) * stage.batch_size

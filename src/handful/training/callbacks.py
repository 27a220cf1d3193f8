"""The interface of a callback, and validation, which is one."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from handful._utils.progress import show_progress
from handful.datasets.dataset import Dataset
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.evaluation.conditions import Perturbation
from handful.evaluation.evaluator import Evaluator
from handful.heads.registry import make_head
from handful.schema import TrainingProgress
from handful.training.learner import Learner
from handful.training.losses import Loss
from handful.training.recipe import Recipe, ValidationConfig

_WAY, _QUERY_COUNT = 5, 15
_MAX_VALIDATION_IMAGES = 2400
_ATTACK_QUERY_COUNT, _ATTACK_EPISODE_COUNT, _ATTACK_STEPS = 4, 15, 7


@dataclass
class TrainingState:
    """What a [`Callback`][handful.Callback] sees of a run. It gives out only copies of the modules.

    Attributes:
        step: The number of finished steps.
        step_count: The length of the run.
        stage: The name of the current stage.
        metrics: This step's `loss`, each loss by name, `gradient_norm` and `rate`; after a validation also
            `val_accuracy` and `val_score`. A number that a callback adds is logged.

    Example:
        ```python
        def on_step_end(self, state):
            if state.step % 100 == 0:
                evaluator = handful.Evaluator(state.copy_encoder(), other_dataset, episodes=50)
                state.metrics["transfer_accuracy"] = evaluator.run("prototype").accuracy
        ```
    """

    _learner: Learner = field(repr=False)
    step: int
    step_count: int
    stage: str = ""
    metrics: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._step_metric_names, self._should_stop = set(self.metrics), False

    @property
    def should_stop(self) -> bool:
        """Set it to end the run after this step. Another callback cannot unset it."""
        return self._should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._should_stop |= bool(value)

    @property
    def has_added_metrics(self) -> bool:
        return not self._step_metric_names.issuperset(self.metrics)

    def copy_encoder(self) -> Encoder:
        """Return a copy of the encoder on the CPU, in evaluation mode."""
        return self._learner.encoder.copy_frozen()

    def copy_loss(self, name: str) -> Loss:
        """Return a copy of a loss, with its weights, on the CPU and in evaluation mode.

        Args:
            name: Its name in the recipe.

        Example:
            ```python
            state.metrics["scale"] = state.copy_loss("classes").log_scale.exp()
            ```
        """
        if name not in self._learner.losses:
            raise HandfulError(f"name must be one of {', '.join(self._learner.losses)}, got '{name}'.")
        return copy.deepcopy(self._learner.losses[name]).cpu().eval().requires_grad_(False)


class Callback:
    """Hooks that [`train`][handful.train] calls with a [`TrainingState`][handful.TrainingState].

    They can add metrics and stop the run. They cannot otherwise change its result: they get copies of the
    modules, and each step seeds its own random numbers. Under torchrun, only the first process calls them.

    Example:
        ```python
        class StopAtAccuracy(handful.Callback):
            def on_train_start(self, state):
                print("Starting at step", state.step)

            def on_step_end(self, state):
                state.metrics["perplexity"] = math.exp(state.metrics["loss"])

            def on_validation(self, state):
                state.should_stop = state.metrics["val_accuracy"] > 80

            def on_train_end(self, state):
                print("Finished at step", state.step)


        handful.train(recipe, dataset, validation, callbacks=[StopAtAccuracy()])
        ```
    """

    def on_train_start(self, state: TrainingState) -> None:
        """Run before the first step, of a resumed run too.

        Args:
            state: The state, without metrics.
        """

    def on_step_end(self, state: TrainingState) -> None:
        """Run after each optimiser step.

        Args:
            state: The state, with that step's metrics.
        """

    def on_validation(self, state: TrainingState) -> None:
        """Run after each validation.

        Args:
            state: The state, with the `val_` metrics.
        """

    def on_train_end(self, state: TrainingState) -> None:
        """Run after the last step, or after a callback has stopped the run.

        Args:
            state: The last step's state. Metrics that are added now are not logged.
        """


def compute_event_steps(step_range: range, event_count: int) -> set[int]:
    """Return up to `event_count` evenly spaced steps, ending at `step_range.stop`."""
    return {
        step_range.start + math.ceil(len(step_range) * index / event_count)
        for index in range(1, event_count + 1)
    }


class Validator:
    """Scores an encoder on fixed episodes, as large as the classes allow, from a subset of their images."""

    def __init__(self, config: ValidationConfig, dataset: Dataset) -> None:
        class_sizes = np.bincount(dataset.labels, minlength=len(dataset.classes))
        if len(class_sizes) < 2 or class_sizes.min() < 2:
            raise HandfulError(
                "Validation needs two classes of two images. Add some, or set validation.count=0."
            )
        self.config, self.head = config, make_head(config.head)
        self.way, self.shot = min(_WAY, len(class_sizes)), min(config.shot, int(class_sizes.min()) - 1)
        self.query_count = min(_QUERY_COUNT, int(class_sizes.min()) - self.shot)
        max_class_size = max(_MAX_VALIDATION_IMAGES // len(class_sizes), self.shot + self.query_count)
        self.dataset = dataset.select_rows(dataset.compute_ranks() < max_class_size)

    def compute_metrics(self, encoder: Encoder) -> dict[str, float]:
        def compute_accuracy(query_count: int, episode_count: int, attack: Perturbation | None) -> float:
            layout = (self.way, self.shot, query_count, episode_count)
            with show_progress(False):
                return (
                    Evaluator(encoder, self.dataset, *layout, use_cache=False).run(self.head, attack).accuracy
                )

        metrics = {"val_accuracy": compute_accuracy(self.query_count, self.config.episodes, None)}
        if self.config.epsilon:
            attack = Perturbation("pgd", self.config.epsilon, _ATTACK_STEPS)
            query_count = min(self.query_count, _ATTACK_QUERY_COUNT)
            metrics["val_attacked"] = compute_accuracy(query_count, _ATTACK_EPISODE_COUNT, attack)
        return metrics | {"val_score": sum(metrics.values()) / len(metrics)}


class ModelSelection(Callback):
    """Validates during the last stage and at a stop, and keeps the best encoder, or without data the last."""

    def __init__(
        self,
        recipe: Recipe,
        validator: Validator | None,
        progress: TrainingProgress,
        listeners: Sequence[Callback],
    ) -> None:
        self.validator, self.progress, self.listeners = validator, progress, listeners
        *_, last_range = recipe.compute_stage_ranges(progress.steps).values()
        self.steps = compute_event_steps(last_range, recipe.validation.count if validator else 1)
        self.best_encoder: Encoder | None = None

    def on_step_end(self, state: TrainingState) -> None:
        if not (state.step in self.steps or state.should_stop):
            return
        encoder, best = state.copy_encoder(), self.progress.best or {}
        metrics = self.validator.compute_metrics(encoder) if self.validator else {}
        if metrics.get("val_score", math.inf) >= best.get("val_score", -math.inf):
            self.progress.best, self.best_encoder = {"step": state.step, **metrics}, encoder
        state.metrics |= metrics
        for listener in self.listeners if self.validator else ():
            listener.on_validation(state)

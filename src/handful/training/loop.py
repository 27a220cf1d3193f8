"""The one training loop, on one process or many, in memory or with a run directory."""

import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from handful._utils import filesystem
from handful._utils.hardware import Precision, select_device, select_precision
from handful._utils.progress import track_progress
from handful._utils.torch_state import derive_seed, fork_random_state, use_ieee_float32, use_torch_defaults
from handful.datasets.benchmarks import BENCHMARKS
from handful.datasets.dataset import Dataset
from handful.encoders.encoder import Encoder, disable_fused_attention
from handful.encoders.files import EncoderSource, load_encoder
from handful.errors import HandfulError
from handful.schema import TrainingProgress
from handful.training.augmentation import Batch
from handful.training.callbacks import Callback, ModelSelection, TrainingState, Validator
from handful.training.checkpoint import Checkpointing, RunDirectory, describe_components
from handful.training.compilation import can_compile
from handful.training.learner import Learner, LossSources
from handful.training.losses import Loss, check_loss
from handful.training.optimizer import compute_learning_rate, create_optimizer
from handful.training.recipe import Recipe, Stage, dump_config
from handful.training.recipe_files import load_recipe
from handful.training.sampling import Sampler
from handful.training.tracking import Logging, create_trackers, run_trackers
from handful.training.views import compute_pgd_loss_ratio, create_views

if TYPE_CHECKING:
    from accelerate import PartialState

# Compiling takes up to a few minutes, which shorter runs do not recover.
_MIN_STEPS_TO_COMPILE, _MIN_MINUTES_TO_COMPILE = 2000, 10
_TIMED_STEP_COUNT, _STEP_TIME_FRACTION = 11, 0.97
# Above this, steps use PGD until the next check, which soon undoes the catastrophic overfitting.
_MAX_PGD_LOSS_RATIO = 1.25


@dataclass
class TrainingResult(TrainingProgress):
    """What [`train`][handful.train] returns.

    Attributes:
        encoder: The selected encoder, on the CPU and in evaluation mode.
        best: Its validation metrics, with their `step`.
        steps: The length of the run.
        step: The number of finished steps, which is less than `steps` if a callback stopped the run.
        seconds: The time spent.
        request: The recipe, budget, seed and data digest. Only an equal request resumes the run.
        is_compiled: Whether it used `torch.compile`.
        pgd_loss_ratio: The loss under PGD over that under FGSM, at the last check of a stage's `guard`.

    Example:
        ```python
        result = handful.train("protonet", dataset, validation, steps=500)
        model = handful.Classifier(encoder=result.encoder).fit("photos/")
        ```
    """

    encoder: Encoder = field(kw_only=True, repr=False, compare=False)


@use_torch_defaults()
@use_ieee_float32()
def train(
    recipe: Recipe | str | PathLike[str],
    dataset: Dataset,
    validation: Dataset | None = None,
    output: str | PathLike[str] | None = None,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    encoder: EncoderSource | None = None,
    losses: LossSources | Sequence[Loss | type[Loss]] = (),
    callbacks: Sequence[Callback] = (),
    log_with: Any = None,
) -> TrainingResult:
    """Train an encoder by a recipe, or resume the run in `output`.

    Args:
        recipe: The result of [`load_recipe`][handful.load_recipe], or a name or file for it.
        dataset: The training classes, from [`open_dataset`][handful.open_dataset].
        validation: Other classes, on which the best weights are selected. None keeps the final weights.
        output: The run directory, for the encoder, the checkpoint and the logs. None writes no files.
        steps: The length of the run, in place of the recipe's.
        minutes: A time budget, in place of `steps`.
        seed: Fixes the initial weights, the batches and their perturbations.
        encoder: A module, an `Encoder` or anything else that [`load_encoder`][handful.load_encoder] takes,
            in place of the recipe's backbone. A copy of it is trained.
        losses: [`Loss`][handful.Loss] instances or classes, in a list or by name. Copies are trained. The
            recipe weights each by its name. One that no stage names is added to all, with the weight 1.
        callbacks: [`Callback`][handful.Callback] instances.
        log_with: One or several trackers of accelerate: names like `wandb`, or `GeneralTracker` instances.

    Returns:
        A [`TrainingResult`][handful.TrainingResult].

    Example:
        ```python
        dataset, validation = (handful.open_dataset("cifar-fs", split=split) for split in ("train", "val"))
        result = handful.train("protonet", dataset, validation, "run/", steps=500, encoder=MyNetwork())
        print(result.best["val_accuracy"])
        ```
    """
    check_budget(steps, minutes, seed)
    _check_inputs(dataset, validation, callbacks)
    losses = _name_losses(losses)
    recipe = _add_missing_losses(recipe if isinstance(recipe, Recipe) else load_recipe(recipe), losses)
    if encoder is not None:
        encoder = load_encoder(encoder, default_size=recipe.network.size or dataset.size)
    directory, process_group = None if output is None else RunDirectory(Path(output)), join_process_group()
    trackers = create_trackers(log_with, directory.path if directory else None)
    validator = Validator(recipe.validation, validation) if validation and recipe.validation.count else None
    trainer = Trainer(recipe, dataset, seed, encoder=encoder, losses=losses, process_group=process_group)
    learner = trainer.learner
    if dataset.name not in BENCHMARKS:  # The user may go on to fit, or test, with these same images.
        fingerprints = {*learner.encoder.spec.trained_fingerprints, *dataset.get_fingerprints()}
        learner.encoder.spec = replace(learner.encoder.spec, trained_fingerprints=sorted(fingerprints))
    request = {
        "recipe": dump_config(recipe),
        "steps": steps,
        "minutes": minutes,
        "seed": seed,
        "processes": trainer.process_count,
        "data": dataset.digest,
    } | describe_components(learner, encoder)

    with ExitStack() as stack:
        if directory and trainer.is_main_process:
            stack.enter_context(filesystem.lock_file(directory.checkpoint_path, wait=False))
        resumed = directory.resume(request, learner, trainer.optimizer) if directory else None
        trainer.synchronize()  # All processes read the directory before one writes to it.
        step_count = steps or recipe.count_steps(len(dataset.labels) // trainer.process_count)
        progress = resumed or TrainingProgress(
            request, step_count, _should_compile(recipe, step_count, minutes)
        )
        progress.is_compiled &= can_compile(trainer.device)
        if progress.is_compiled:
            learner.compile_methods()
        try:
            if minutes and not resumed:
                progress.steps, progress.seconds = trainer.estimate_step_count(minutes, validator)
            selection = ModelSelection(recipe, validator, progress, callbacks)
            all_callbacks = [
                *callbacks,
                selection,
                Logging(progress, directory.log if directory else None, trackers),
            ]
            if directory:
                all_callbacks.append(Checkpointing(directory, progress, learner, trainer.optimizer))
            with run_trackers(trackers if trainer.is_main_process else [], request):
                trainer.run(progress, all_callbacks)
        except FloatingPointError as error:
            checkpoint_note = f" The last good checkpoint is kept in {output}." if directory else ""
            raise HandfulError(
                f"Training stopped at step {progress.step + 1}: the loss is not finite.{checkpoint_note} "
                "Try a lower optimiser.rate, or optimiser.clip."
            ) from error
        best_encoder = selection.best_encoder or learner.encoder.copy_frozen()
        if directory and not selection.best_encoder and directory.encoder_path.exists():
            best_encoder.network.load_state_dict(directory.read_encoder_state())  # From before the resume.
    return TrainingResult(**vars(progress), encoder=best_encoder.to(memory_format=torch.contiguous_format))


class Trainer:
    """Runs a recipe's steps. Without `process_group`, it runs alone, under torchrun too."""

    def __init__(
        self,
        recipe: Recipe,
        dataset: Dataset,
        seed: int = 0,
        *,
        encoder: Encoder | None = None,
        losses: LossSources | None = None,
        precision: Precision | None = None,
        process_group: "PartialState | None" = None,
    ) -> None:
        self.recipe, self.seed, self.process_group = recipe, seed, process_group
        self.device: torch.device = process_group.device if process_group else select_device()
        self.process_count: int = process_group.num_processes if process_group else 1
        self.process_index: int = process_group.process_index if process_group else 0
        self.is_main_process = self.process_index == 0
        size = recipe.network.size or (encoder.spec.size if encoder else dataset.size)
        precision = precision or select_precision(self.device)
        with fork_random_state(self.device, derive_seed(seed)):
            self.learner = learner = Learner(
                recipe, dataset.classes, size, precision, encoder, losses, self.device
            )
            self.sampler = Sampler(dataset, size, learner.accepts_smaller_images, seed, self.device)
            for stage in recipe.active_stages.values():
                self.sampler.sample_batch(stage, 0)  # A later stage that cannot run should fail now.
        pretrained_modules = [learner.backbone, *learner.branches] if learner.is_pretrained else []
        self.optimizer = create_optimizer(recipe.optimizer, learner, pretrained_modules, precision)
        self.pgd_loss_ratio = 1.0  # At the last check for catastrophic overfitting.
        self._parallel_learner: nn.Module = learner
        if self.process_count > 1:  # A stage leaves the other stages' losses unused.
            self._parallel_learner = nn.parallel.DistributedDataParallel(learner, find_unused_parameters=True)

    def run(
        self, progress: TrainingProgress, callbacks: Sequence[Callback], description: str = "Training"
    ) -> None:
        """Take the remaining steps, and update `progress`. A callback may change `progress.steps`."""
        callbacks = callbacks if self.is_main_process else ()
        self.pgd_loss_ratio = progress.pgd_loss_ratio
        state = TrainingState(self.learner, progress.step, progress.steps)
        for callback in callbacks:
            callback.on_train_start(state)
        start_time = time.monotonic() - progress.seconds
        for step in _iterate_steps(progress, description if self.is_main_process else None):
            ranges = self.recipe.compute_stage_ranges(progress.steps)
            name, step_range = next(item for item in ranges.items() if step in item[1])
            stage = self.recipe.stages[name]
            learning_rate = compute_learning_rate(self.recipe.optimizer, step, progress.steps)
            epsilon = stage.compute_epsilon(step - step_range.start, len(step_range))
            metrics = self.run_step(stage, step, learning_rate, epsilon) | {"rate": learning_rate}
            progress.pgd_loss_ratio = self.pgd_loss_ratio
            progress.is_compiled &= not self.learner.compiler.has_failed
            progress.step, progress.seconds = step + 1, time.monotonic() - start_time
            state = TrainingState(self.learner, progress.step, progress.steps, name, metrics)
            for callback in callbacks:
                callback.on_step_end(state)
            if self._broadcast(state.should_stop):
                break
        for callback in callbacks:
            callback.on_train_end(state)
        self.synchronize()

    @torch.enable_grad()
    @use_ieee_float32()
    def run_step(self, stage: Stage, step: int, learning_rate: float, epsilon: float) -> dict[str, float]:
        """Return the losses. Raise FloatingPointError, with the weights unchanged, if one is not finite."""
        is_checked = bool(stage.overfitting_check_interval)
        if is_checked and step % stage.overfitting_check_interval == 0:
            with self._seed_step(step), _preserve_state(self.learner):
                ratio = compute_pgd_loss_ratio(self.learner, stage, self._sample_batch(stage, step), epsilon)
            self.pgd_loss_ratio = float(self._average(ratio))
        attack_stage = stage.with_pgd() if is_checked and self.pgd_loss_ratio > _MAX_PGD_LOSS_RATIO else stage
        with self._seed_step(step):
            batch = self._sample_batch(stage, step)
            with disable_fused_attention(self.learner.encoder, self.learner.precision):
                views = create_views(self.learner, attack_stage, batch, epsilon)
                losses = self._parallel_learner(stage, batch, *views)
            self.optimizer.zero_grad()
            losses["loss"].backward()
        max_norm = self.recipe.optimizer.max_grad_norm or torch.inf
        gradient_norm = nn.utils.clip_grad_norm_(self.learner.parameters(), max_norm)
        values = self._average(torch.stack([*losses.values(), gradient_norm]).detach())
        if not values.isfinite().all():
            raise FloatingPointError("The loss or its gradient is not finite.")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]
        self.optimizer.step()
        metrics = dict(zip([*losses, "gradient_norm"], values.tolist(), strict=True))
        return metrics | {"pgd_lead": self.pgd_loss_ratio} if is_checked else metrics

    def estimate_step_count(self, minutes: float, validator: Validator | None) -> tuple[int, float]:
        """Return how many steps fit in `minutes`, and the seconds spent on timing, which is undone."""
        start_time, step_seconds = time.perf_counter(), 0.0
        stages = self.recipe.active_stages.values()
        with _preserve_state(self.learner):
            for stage in stages:
                durations = []
                for step in range(_TIMED_STEP_COUNT):
                    step_start_time = time.perf_counter()
                    self.run_step(stage, step, 0.0, stage.epsilon)
                    durations.append(time.perf_counter() - step_start_time)
                step_seconds += median(durations[2:]) * stage.step_fraction
        step_seconds /= sum(stage.step_fraction for stage in stages)
        self.optimizer.state.clear()
        validation_start_time = time.perf_counter()
        if validator:
            with fork_random_state(self.device):
                validator.compute_metrics(self.learner.encoder.copy_frozen())
        end_time = time.perf_counter()
        overhead = end_time - start_time + (end_time - validation_start_time) * self.recipe.validation.count
        available_seconds = max(60 * minutes - overhead, 30 * minutes)
        step_count = max(1, round(_STEP_TIME_FRACTION * available_seconds / step_seconds))
        return self._broadcast(step_count), end_time - start_time

    def synchronize(self) -> None:
        if self.process_group:
            self.process_group.wait_for_everyone()

    def _average(self, values: Tensor) -> Tensor:
        if self.process_count > 1:
            torch.distributed.all_reduce(values)
        return values / self.process_count

    def _broadcast(self, value: int) -> int:
        """Return the main process's `value`."""
        if self.process_count == 1:
            return value
        torch.distributed.broadcast(tensor := torch.tensor([int(value)], device=self.device), 0)
        return int(tensor)

    def _get_batch_index(self, step: int) -> int:
        return step * self.process_count + self.process_index

    def _seed_step(self, step: int) -> AbstractContextManager[None]:
        return fork_random_state(self.device, derive_seed(self.seed, self._get_batch_index(step), 0))

    def _sample_batch(self, stage: Stage, step: int) -> Batch:
        return self.learner.add_targets(stage, self.sampler.sample_batch(stage, self._get_batch_index(step)))


def join_process_group() -> "PartialState | None":
    """Return accelerate's processes under torchrun. Every collective operation from here on has a timeout.

    Elsewhere return None, since accelerate would fix the device of every later Accelerator in the program.
    """
    if "LOCAL_RANK" not in os.environ:
        return None
    with warnings.catch_warnings():  # The import adds a warning filter.
        from accelerate import PartialState

    return PartialState(cpu=select_device().type == "cpu")


def check_budget(steps: int | None, minutes: float | None, seed: int) -> None:
    if steps is not None and minutes is not None:
        raise HandfulError("Give `steps` or `minutes`, not both.")
    for name, value in (("steps", steps), ("minutes", minutes)):
        if value is not None and not 0 < value < math.inf:
            raise HandfulError(f"`{name}` must be above 0, got {value:g}.")
    if seed < 0:
        raise HandfulError(f"`seed` must be at least 0, got {seed}.")


def _check_inputs(dataset: Any, validation: Any, callbacks: Any) -> None:
    for name, value in (("dataset", dataset), ("validation", dataset if validation is None else validation)):
        if not isinstance(value, Dataset):
            raise HandfulError(f"`{name}` must come from handful.open_dataset, got a {type(value).__name__}.")
    if not (isinstance(callbacks, Sequence) and all(isinstance(entry, Callback) for entry in callbacks)):
        raise HandfulError(f"`callbacks` must be a list of handful.Callback instances, got {callbacks!r}.")


def _name_losses(losses: Any) -> LossSources:
    is_named = isinstance(losses, Mapping)
    sources = list(losses.values()) if is_named else losses if isinstance(losses, list | tuple) else [losses]
    for source in sources:
        check_loss(source)
    names = list(losses) if is_named else [source.name for source in sources]
    if len(set(names)) < len(names):
        raise HandfulError(f"`losses` repeats a name, in {names}. Pass a dictionary from names to losses.")
    return dict(zip(names, sources, strict=True))


def _add_missing_losses(recipe: Recipe, losses: LossSources) -> Recipe:
    stages = recipe.stages
    weights = {name: 1.0 for name in losses if all(name not in stage.losses for stage in stages.values())}
    return replace(
        recipe, stages={name: replace(stage, losses=stage.losses | weights) for name, stage in stages.items()}
    )


def _should_compile(recipe: Recipe, step_count: int, minutes: float | None) -> bool:
    if recipe.compile != "auto":
        return recipe.compile == "always"
    return minutes >= _MIN_MINUTES_TO_COMPILE if minutes else step_count >= _MIN_STEPS_TO_COMPILE


def _iterate_steps(progress: TrainingProgress, description: str | None) -> Iterator[int]:
    """Yield the remaining steps. The progress bar stays in proportion if `progress.steps` changes."""
    tick_count = progress.steps
    ticks = range(progress.step + 1, tick_count + 1)
    for tick in track_progress(ticks, description, len(ticks)) if description and ticks else ticks:
        while progress.step * tick_count < tick * progress.steps:
            yield progress.step


@contextmanager
def _preserve_state(model: nn.Module) -> Iterator[None]:
    """Restore the parameters and buffers on exit, for a measurement that needs the live, compiled model."""
    buffers = [
        (module, *entry) for module in model.modules() for entry in module.named_buffers(recurse=False)
    ]
    snapshots = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    try:
        yield
    finally:
        for module, name, buffer in buffers:  # A module may have assigned a new tensor.
            setattr(module, name, buffer)
        with torch.no_grad():
            for tensor, snapshot in snapshots:
                tensor.copy_(snapshot)

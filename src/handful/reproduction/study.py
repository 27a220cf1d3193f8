"""A table of results, and the runs and measurements behind it. Each is saved, so a stopped table resumes."""

import json
import math
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from handful._utils.file_kinds import JSON_OBJECT, TABLE_JSON, TABLE_MARKDOWN
from handful._utils.filesystem import open_atomic_writer
from handful._utils.hardware import select_device, select_precision
from handful.datasets.benchmarks import find_benchmark
from handful.datasets.dataset import Dataset
from handful.datasets.opening import open_dataset
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.evaluation.conditions import Perturbation
from handful.evaluation.evaluator import Evaluator
from handful.evaluation.metrics import compute_mean_and_interval
from handful.training.callbacks import Callback
from handful.training.checkpoint import RunDirectory
from handful.training.finetuning import evaluate_finetuned
from handful.training.loop import TrainingResult, check_budget, train
from handful.training.recipe import Recipe
from handful.training.recipe_files import load_recipe
from handful.training.sampling import get_image_size, load_splits

PUBLISHED: dict[str, Any] = tomllib.loads((files(__package__) / "published.toml").read_text("utf-8"))
SHOTS = (1, 5)
WITHOUT_WARP_LOSS: dict[str, Any] = {"stages.classes.losses.warp": 0}  # Makes a FLAT recipe its baseline.

_WAY, _QUERY_COUNT = 5, 15
_MAX_VALIDATIONS_UNDER_BUDGET = 2
_ATTACK_QUERY_COUNT, _ATTACK_EPISODE_DIVISOR = 4, 6


@dataclass(frozen=True)
class Score:
    """An accuracy in percent, with the half-width of its 95% interval."""

    accuracy: float
    ci95: float | None = None

    def __str__(self) -> str:
        return f"{self.accuracy:.1f}" + ("" if self.ci95 is None else f" ± {self.ci95:.1f}")


Cell = Score | str | int | float | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class Table:
    """Measured results beside a paper's."""

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def format_lines(self) -> list[str]:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        grid = [columns, ["---"] * len(columns)]
        grid += [[_format_cell(row.get(column)) for column in columns] for row in self.rows]
        widths = [max(map(len, cells)) for cells in zip(*grid, strict=True)]
        body = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in grid]
        return [f"# {self.title}", "", *body, "", *(f"- {note}" for note in self.notes)]

    def save(self, directory: Path, name: str) -> None:
        texts = {"md": "\n".join(self.format_lines()), "json": json.dumps(asdict(self), indent=1)}
        for (suffix, text), kind in zip(texts.items(), (TABLE_MARKDOWN, TABLE_JSON), strict=True):
            with open_atomic_writer(directory / f"{name}.{suffix}", kind) as temporary_path:
                temporary_path.write_text(text + "\n", "utf-8", "backslashreplace")


def _format_cell(cell: Cell) -> str:
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int | float) else str(cell)


@dataclass(frozen=True)
class Variant:
    name: str  # Part of the name of its run directory.
    recipe_name: str
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    directory: RunDirectory
    result: TrainingResult

    @property
    def encoder(self) -> Encoder:
        return self.result.encoder

    def format_budget(self) -> str:
        return f"{self.result.steps:,} steps, {self.result.seconds / 60:.1f} min"

    def measure_once(self, key_parts: Sequence[object], measure: Callable[[], Any]) -> Any:
        """Return the result of `measure`, which is cached as JSON under `key_parts`."""
        path, key = self.directory.path / "measured.json", ", ".join(map(str, key_parts))
        measurements = json.loads(path.read_text("utf-8")) if path.exists() else {}
        if key not in measurements:
            measurements[key] = measure()
            with open_atomic_writer(path, JSON_OBJECT) as temporary_path:
                temporary_path.write_text(json.dumps(measurements) + "\n", "utf-8")
        return measurements[key]


@dataclass(frozen=True)
class Study:
    data: str
    root: Path | None
    output_directory: Path
    minutes: float | None = None  # Of training, for the whole table.
    steps: int | None = None  # For each run.
    overrides: Sequence[str] = ()
    episode_count: int = 600
    fid_image_count: int = 10_000
    fid_encoder: str | None = None
    test_data: str = "cub"  # For the table across data sets.
    test_root: Path | None = None
    seed: int = 0
    allow_incomplete: bool = False
    _incomplete_names: dict[str, None] = field(default_factory=dict)  # Shared by all copies.

    def __post_init__(self) -> None:
        check_budget(self.steps, self.minutes, self.seed)
        if self.episode_count < 1 or self.fid_image_count < 2:
            raise HandfulError(
                "`episodes` must be at least 1 and `images` at least 2, "
                f"got {self.episode_count} and {self.fid_image_count}."
            )

    def with_default_data(self, data: str) -> Self:
        benchmark = find_benchmark(self.data)
        return replace(self, data=benchmark.name if benchmark else self.data or data)

    def scale_time_budget(self, factor: float) -> Self:
        return replace(self, minutes=self.minutes and factor * self.minutes)

    def open_split(self, split: str, image_size: int) -> Dataset:
        dataset = open_dataset(
            self.data, self.root, split, photo_size=image_size, partial=self.allow_incomplete
        )
        if dataset.partial:
            self._incomplete_names[dataset.name] = None
        return dataset

    def load_recipe(self, variant: Variant) -> Recipe:
        recipe = load_recipe(variant.recipe_name, [*self.overrides, variant.overrides])
        if self.steps or self.minutes:  # Validation must not dominate a short run.
            count = min(recipe.validation.count, _MAX_VALIDATIONS_UNDER_BUDGET)
            return replace(recipe, validation=replace(recipe.validation, count=count))
        return recipe

    def train_variants(
        self, variants: Sequence[Variant], equal_steps: bool = False, callbacks: Sequence[Callback] = ()
    ) -> list[Run]:
        """Give each an equal part of the minutes or, with `equal_steps`, as many steps as the first took."""
        recipes = list(map(self.load_recipe, variants))
        steps, minutes = self.steps, None if self.minutes is None else self.minutes / len(variants)
        runs = []
        for variant, recipe in zip(variants, recipes, strict=True):
            budget = f"{steps}-steps" if steps else f"{minutes:.3g}-minutes" if minutes else "in-full"
            path = self.output_directory / "runs" / Path(self.data).name / f"{variant.name}-{budget}"
            splits = load_splits(recipe, partial(self.open_split, image_size=get_image_size(recipe)))
            result = train(
                recipe, *splits, path, steps=steps, minutes=minutes, seed=self.seed, callbacks=callbacks
            )
            runs.append(Run(recipe, RunDirectory(path), result))
            if equal_steps and minutes:
                steps, minutes = result.steps, None
        return runs

    def compute_score(
        self,
        run: Run,
        test_set: Dataset,
        shot: int,
        perturbation: Perturbation | None = None,
        finetune: bool = False,
    ) -> Score:
        return Score(
            *compute_mean_and_interval(self.evaluate_episodes(run, test_set, shot, perturbation, finetune))
        )

    def evaluate_episodes(
        self,
        run: Run,
        test_set: Dataset,
        shot: int,
        perturbation: Perturbation | None = None,
        finetune: bool = False,
    ) -> list[float]:
        """Return the 5-way accuracy of each episode, with the recipe's head or its fine-tuning."""
        query_count, episode_count = self._get_episode_layout(bool(perturbation and perturbation.is_attack))
        method = run.recipe.finetune if finetune else run.recipe.validation.head

        def measure_accuracies() -> list[float]:
            evaluator = Evaluator(run.encoder, test_set, _WAY, shot, query_count, episode_count, self.seed)
            if isinstance(method, str):
                return evaluator.run(method, perturbation).by_episode
            return evaluate_finetuned(evaluator, method, perturbation).by_episode

        key_parts = [test_set.digest, method, shot, episode_count, perturbation or "clean"]
        return run.measure_once(key_parts, measure_accuracies)

    def score_shots(
        self, run: Run, test_set: Dataset, published: Sequence[float] | None, finetune: bool = False
    ) -> Row:
        """Return the run's budget, and its accuracy at each of SHOTS beside the published one."""
        cells: Row = {"Budget": run.format_budget()}
        for index, shot in enumerate(SHOTS):
            cells[f"{shot}-shot"] = self.compute_score(run, test_set, shot, finetune=finetune)
            cells[f"{shot}-shot: paper"] = published[index] if published else None
        return cells

    def describe_episodes(self, has_attacks: bool = False) -> str:
        layouts = (self._get_episode_layout(is_attack) for is_attack in (False, True))
        clean, attacked = (
            f"{episodes} episodes of {_WAY * queries} queries" for queries, episodes in layouts
        )
        return f"Test classes, {_WAY}-way, {clean}" + f"; under attack, {attacked}" * has_attacks + "."

    def describe_setup(self, paper_data: str, paper_budget: str) -> list[str]:
        device = select_device()
        overrides = f", with {' '.join(self.overrides)}" if self.overrides else ""
        return [
            f"Ours: {self.data}, {select_precision(device)} on {device.type}, seed {self.seed}{overrides}.",
            f"The paper's: {paper_data}, {paper_budget}.",
            *(
                f"PARTIAL DATA: {name} is not comparable with published figures."
                for name in self._incomplete_names
            ),
        ]

    def _get_episode_layout(self, is_attack: bool) -> tuple[int, int]:
        """Return the number of queries of each class, and the number of episodes."""
        if is_attack:
            return _ATTACK_QUERY_COUNT, math.ceil(self.episode_count / _ATTACK_EPISODE_DIVISOR)
        return _QUERY_COUNT, self.episode_count

"""The calibration of a fit's confidence, interval, `unknown` flag and label issues, at five shots.

Usage: python benchmarks/trust.py PRACTICE HARDER [--draws 20] [--cache DIR]

Each task is measured with the constants that the other tasks select from SEARCHES, on other episodes.
`--as-shipped` skips that search and measures the constants in the source.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from encoded_tasks import (
    DEFAULT_HEAD,
    EncodedTask,
    fit_default_model,
    get_default_encoder,
    load_or_compute,
    select_burst_sources,
)
from practice import Episode, build_targets, read_tasks
from tables import print_header, print_machine, print_row
from torch import Tensor

from handful.classifier import calibration, grouping, summary
from handful.classifier.model import Model, build_model
from handful.classifier.model_selection import HeadSelection, select_head
from handful.classifier.support_set import SupportSet
from handful.classifier.validation import find_new_objects
from handful.heads import hellinger

SHOT_COUNT, SMALL_CLASS_SIZE, LARGE_CLASS_SIZE, MAX_IMBALANCED_CLASSES = 5, 2, 20, 10
SEARCH_SEED, SEARCH_EPISODE_COUNT, MEASUREMENT_SEED = 5, 8, 0
MODULES_WITH_CONSTANTS = (calibration, grouping, summary, hellinger)
Constants = dict[str, float]
Metrics = dict[str, float]


@contextmanager
def override_constants(constants: Constants) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in constants.items():
            (module,) = (module for module in MODULES_WITH_CONSTANTS if hasattr(module, name))
            stack.enter_context(patch.object(module, name, value))
        yield


@dataclass
class Trial:
    """One episode of a task, as each kind of support set."""

    encoded: EncodedTask
    episode: Episode
    seed: int

    def build_distinct_set(self, class_count: int | None = None, shot_count: int = SHOT_COUNT) -> SupportSet:
        return self.encoded.build_support_set(self.episode.support[:class_count, :shot_count])

    def build_mislabelled_set(self) -> SupportSet:
        """Return a set whose first example has the label of the second class."""
        labels = np.r_[1, build_targets(self.episode.support)[1:]]
        return self.encoded.build_support_set(self.episode.support, labels)

    def build_burst_set(self, class_count: int | None = None) -> tuple[SupportSet, np.ndarray]:
        """Return five bursts of 3 to 5 images a class, and queries [classes, 10] of other objects."""
        generator, task, episode = np.random.default_rng(self.seed), self.encoded.task, self.episode
        sources = select_burst_sources(task)[task.targets[episode.support[:, 0]]]
        indices = generator.permuted(sources, axis=1)[:, :SHOT_COUNT]
        pools = zip(np.hstack([episode.queries, episode.support]), indices, strict=True)
        queries = np.stack([pool[~np.isin(pool, used)][: episode.queries.shape[1]] for pool, used in pools])
        indices = indices[:class_count]
        burst_sizes = generator.integers(3, 6, indices.size)
        return self.encoded.build_support_set(indices, burst_sizes=burst_sizes), queries

    def build_imbalanced_set(self) -> tuple[SupportSet, np.ndarray, int]:
        """Return a support set, queries, and the number of small classes, which are the first third."""
        generator, targets = np.random.default_rng(self.seed), self.encoded.task.targets
        classes = targets[self.episode.support[:MAX_IMBALANCED_CLASSES, 0]]
        rows = [generator.permutation(np.flatnonzero(targets == target)) for target in classes]
        small_count, query_count = round(len(rows) / 3), min(10, min(map(len, rows)) - LARGE_CLASS_SIZE)
        sizes = [SMALL_CLASS_SIZE] * small_count + [LARGE_CLASS_SIZE] * (len(rows) - small_count)
        indices = np.concatenate([row[:size] for row, size in zip(rows, sizes, strict=True)])
        support_set = self.encoded.build_support_set(indices, np.repeat(range(len(rows)), sizes))
        return support_set, np.stack([row[-query_count:] for row in rows]), small_count

    def measure_calibration(self, model: Model, queries: np.ndarray) -> Metrics:
        logits, novelty = model.score_features(self.encoded.get_query_features(queries))
        confidences, predictions = logits.softmax(1).max(1)
        accuracy = float(np.mean(predictions.numpy() == build_targets(queries)))
        lower, upper = model.summary.accuracy_interval or (np.inf, np.inf)
        return {
            "Accuracy": 100 * accuracy,
            "Confidence less accuracy": 100 * (float(confidences.mean()) - accuracy),
            "Interval coverage": 100 * (lower <= accuracy <= upper),
            "Interval width": 100 * (upper - lower),
            "Known images flagged": compute_percentage(novelty > 0),
            "False label issues a fit": len({issue.path for issue in model.summary.label_issues}),
        }

    def measure_ood_detection(self, support_set: SupportSet, queries: np.ndarray) -> Metrics:
        novelty = fit_default_model(support_set).score_features(self.encoded.get_query_features(queries))[1]
        is_ood = torch.from_numpy(build_targets(queries) >= len(support_set.classes))
        return {
            "Half of the classes: unknown images flagged": compute_percentage(novelty[is_ood] > 0),
            "Half of the classes: known images flagged": compute_percentage(novelty[~is_ood] > 0),
        }

    def measure_small_class_ratio(self, model: Model, queries: np.ndarray, small_count: int) -> float:
        """Return the number of predictions of the small classes over the number of their queries."""
        predictions = model.score_features(self.encoded.get_query_features(queries))[0].argmax(1)
        return int((predictions < small_count).sum()) / queries[:small_count].size

    def measure_all_metrics(self) -> Metrics:
        half_count, queries = (len(self.episode.support) + 1) // 2, self.episode.queries
        distinct_set, (burst_set, burst_queries) = self.build_distinct_set(), self.build_burst_set()
        metrics = self.measure_calibration(fit_default_model(distinct_set), queries)
        metrics |= self.measure_ood_detection(self.build_distinct_set(half_count), queries)
        metrics["Distinct images grouped"] = measure_false_grouping(distinct_set)
        new_indices = find_new_objects(distinct_set, self.encoded.build_support_set(queries))[1]
        metrics["New images excluded as repeats"] = 100 - 100 * len(new_indices) / queries.size
        metrics["Injected label error found"] = measure_label_error_recall(
            fit_default_model(self.build_mislabelled_set())
        )
        imbalanced_set, *imbalanced_queries = self.build_imbalanced_set()
        metrics["Classes of 2 beside 20: predicted over true count"] = self.measure_small_class_ratio(
            fit_default_model(imbalanced_set), *imbalanced_queries
        )
        burst_metrics = {"Detected as one group": measure_burst_recall(burst_set)}
        burst_metrics |= self.measure_calibration(fit_default_model(burst_set), burst_queries)
        burst_metrics |= self.measure_ood_detection(self.build_burst_set(half_count)[0], burst_queries)
        return metrics | {f"Bursts. {name}": value for name, value in burst_metrics.items()}


def compute_percentage(mask: Tensor) -> float:
    return 100 * float(mask.float().mean())


def measure_false_grouping(distinct_set: SupportSet) -> float:
    return compute_percentage(distinct_set.object_weights < 1)


def measure_burst_recall(burst_set: SupportSet) -> float:
    groups_by_source = defaultdict(set)
    for example, group in zip(burst_set.examples, burst_set.groups.tolist(), strict=True):
        groups_by_source[example.name].add(group)
    return 100 * float(np.mean([len(groups) == 1 for groups in groups_by_source.values()]))


def measure_label_error_recall(model: Model) -> float:
    return 100 * any(issue.example_index == 0 for issue in model.summary.label_issues)


def expand_grid(**values: tuple[float, ...]) -> list[Constants]:
    return [dict(zip(values, combination, strict=True)) for combination in product(*values.values())]


# For each search: the candidates, and a candidate's cost from its metrics [metrics, tasks].
SEARCHES: dict[str, tuple[list[Constants], Callable[[np.ndarray], float]]] = {
    "groups": (
        expand_grid(_WEAK_CONTRAST=(0.2, 0.25), _STRONG_CONTRAST=(0.3, 0.34, 0.4)),
        lambda metrics: 3 * metrics[0].mean() - metrics[1].mean(),
    ),
    "temperature": (
        expand_grid(
            _PRIOR_SCALE=(14, 18, 23), _PRIOR_EXPONENT=(0.3, 0.45, 0.6, 0.75), _PRIOR_LOG_STD=(0.4, 0.7, 1.1)
        ),
        lambda metrics: np.abs(metrics).mean(),
    ),
    "threshold": (
        expand_grid(_DEVIATIONS_BELOW_MEAN=(1.3, 1.38, 1.45, 1.6)),
        lambda metrics: abs(metrics.mean() - 5),
    ),
    "interval": (
        expand_grid(_EFFECTIVE_SAMPLE_FRACTION=(1.0, 0.9, 0.8), _MAX_ERROR_REDUCTION=(0.0, 0.1, 0.2)),
        lambda metrics: abs(metrics.mean() - 95),
    ),
    "label issues": (  # The highest recall with at most 0.1 false issues a fit.
        expand_grid(_MIN_PROBABILITY=(0.4, 0.55, 0.7, 0.85)),
        lambda metrics: 1000 * max(0.0, metrics[0].mean() - 0.1) - metrics[1].mean(),
    ),
    "small classes": (
        expand_grid(_OFFSET_FRACTION=(0.7, 0.8, 0.9, 1.0)),
        lambda metrics: np.square(metrics - 1).mean(),
    ),
}


def search_trial(trial: Trial) -> dict[str, Tensor]:
    """Return each search's metrics [candidates, metrics]."""

    def create_builder(support_set: SupportSet) -> Callable[[], Model]:
        """Cross-validate once, since the calibration constants do not affect that."""
        return partial(
            build_model, get_default_encoder(), support_set, select_head(support_set, DEFAULT_HEAD)
        )

    distinct_set, (burst_set, burst_queries) = trial.build_distinct_set(), trial.build_burst_set()
    build_distinct_model, build_burst_model = create_builder(distinct_set), create_builder(burst_set)
    build_mislabelled_model = create_builder(trial.build_mislabelled_set())
    # The temperature's prior matters most with few examples.
    few_shot_builders = [create_builder(trial.build_distinct_set(shot_count=count)) for count in (2, 3)]
    imbalanced_set, *imbalanced_queries = trial.build_imbalanced_set()

    def measure_metric(name: str, build=build_distinct_model, queries=trial.episode.queries) -> float:
        return trial.measure_calibration(build(), queries)[name]

    def measure_imbalance() -> float:
        model = build_model(get_default_encoder(), imbalanced_set, HeadSelection(DEFAULT_HEAD, 0.25, None))
        return trial.measure_small_class_ratio(model, *imbalanced_queries)

    measurements = {
        # `replace` drops the cached groups.
        "groups": lambda: [
            measure_false_grouping(replace(distinct_set)),
            measure_burst_recall(replace(burst_set)),
        ],
        "temperature": lambda: [
            measure_metric("Confidence less accuracy", build)
            for build in (build_distinct_model, *few_shot_builders)
        ],
        "threshold": lambda: [measure_metric("Known images flagged")],
        "interval": lambda: [
            measure_metric("Interval coverage"),
            measure_metric("Interval coverage", build_burst_model, burst_queries),
        ],
        "label issues": lambda: [
            measure_metric("False label issues a fit"),
            measure_label_error_recall(build_mislabelled_model()),
        ],
        "small classes": lambda: [measure_imbalance()],
    }
    results = {}
    for name, (candidates, _) in SEARCHES.items():
        rows = [override_constants(constants)(measurements[name])() for constants in candidates]
        results[name] = torch.tensor(rows, dtype=torch.float32)
    return results


def sample_trials(encoded: EncodedTask, trial_count: int, seed: int) -> list[Trial]:
    episodes = encoded.task.sample_episodes(SHOT_COUNT, trial_count, seed)
    return [Trial(encoded, episode, 1000 * seed + index) for index, episode in enumerate(episodes)]


def search_task(encoded: EncodedTask) -> dict[str, Tensor]:
    results = list(map(search_trial, sample_trials(encoded, SEARCH_EPISODE_COUNT, SEARCH_SEED)))
    return {name: torch.stack([result[name] for result in results]).mean(0) for name in SEARCHES}


def select_constants(search_results: list[dict[str, Tensor]]) -> Constants:
    constants: Constants = {}
    for name, (candidates, compute_cost) in SEARCHES.items():
        metrics = torch.stack([result[name] for result in search_results], 2).numpy()
        constants |= candidates[np.argmin(list(map(compute_cost, metrics)))]
    return constants


def measure_task(encoded: EncodedTask, constants: Constants, episode_count: int) -> Metrics:
    with override_constants(constants):
        trials = sample_trials(encoded, episode_count, MEASUREMENT_SEED)
        rows = [trial.measure_all_metrics() for trial in trials]
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=Path, nargs="+")
    parser.add_argument("--draws", type=int, default=20, help="The number of episodes of each task.")
    parser.add_argument("--cache", type=Path, help="A directory for the embeddings and the search results.")
    parser.add_argument("--as-shipped", action="store_true")
    arguments = parser.parse_args()
    tasks = [EncodedTask(task, arguments.cache) for task in read_tasks(*arguments.roots)]
    task_names = [encoded.task.name for encoded in tasks]
    print_machine()
    constants_by_task: list[Constants] = [{}] * len(tasks)
    if not arguments.as_shipped:
        results = [
            load_or_compute(arguments.cache, f"{encoded.task.name}-search", partial(search_task, encoded))
            for encoded in tasks
        ]
        constants_by_task = [
            select_constants(results[:index] + results[index + 1 :]) for index in range(len(tasks))
        ]
        print_header(["Constant, selected without", *task_names, "On all tasks"])
        for name, value in select_constants(results).items():
            print_row(name, *(constants[name] for constants in constants_by_task), value)
    columns = [measure_task(*pair, arguments.draws) for pair in zip(tasks, constants_by_task, strict=True)]
    print_header(["%", *task_names, "Mean"])
    for name in columns[0]:
        values = [column[name] for column in columns]
        print_row(name, *(f"{value:.2f}" for value in [*values, np.mean(values)]))


if __name__ == "__main__":
    main()

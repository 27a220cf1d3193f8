"""`fit --robust` and `--finetune` beside the default fit, on one episode a task.

A fit has two thirds of the task's classes, at most 10, with 5 examples and 20 queries each. Up to 40 images
of the other classes are out of distribution. Each task is calibrated with the constants that the other tasks
select from SEARCHES, or with `--as-shipped` those in the source.

Usage: python benchmarks/tuned_fit.py PRACTICE [HARDER] [--tasks NAME...] [--cache DIR]
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
import torch
from encoded_tasks import EncodedTask, fit_default_model
from practice import Task, build_targets, read_tasks
from tables import print_header, print_machine, print_row
from trust import Constants, Metrics, expand_grid, override_constants

from handful import Classifier, load_encoder, save_encoder
from handful.classifier import calibration, fitting
from handful.classifier.model import build_model
from handful.classifier.model_selection import select_head
from handful.classifier.support_set import decode_examples, encode_examples
from handful.classifier.validation import TestSet
from handful.data.labels import LabelledImages
from handful.evaluation.robustness import count_robust_correct
from handful.perturbations.noise import add_noise

MAX_CLASS_COUNT, SHOT_COUNT, QUERY_COUNT, OOD_COUNT = 10, 5, 20, 40
# Each mode of tuning, with the constant in `calibration` that sets its threshold.
THRESHOLD_CONSTANTS = {"robust": "ROBUST_THRESHOLD_DEVIATIONS", "finetune": "_FINETUNED_THRESHOLD_DEVIATIONS"}
MODES = tuple(THRESHOLD_CONSTANTS)
# Each search's candidates, its modes, and the metric whose mean should be nearest to a target.
SEARCHES = [
    (
        expand_grid(_TYPICAL_TUNED_TEMPERATURE=(2.5, 3.5, 5.0, 7.0), _TUNED_PRIOR_LOG_STD=(0.15, 0.3, 0.5)),
        MODES,
        "Absolute difference",
        0.0,
    ),
    *(
        (expand_grid(**{name: (1.0, 1.1, 1.2, 1.35, 1.5, 1.7)}), (mode,), "Known images flagged", 0.08)
        for mode, name in THRESHOLD_CONSTANTS.items()
    ),
]
Measurement = Callable[[Constants], Metrics]


def fit_with_cache(
    classifier: Classifier, image_paths: list[Path], labels: np.ndarray, cache_path: Path | None
) -> Callable[[], float]:
    """Fit `classifier`, with the encoder in `cache_path` if that exists.

    Return a function that computes its prior temperature again, under the constants then in effect.
    """
    is_cached = cache_path is not None and cache_path.exists()
    tune_encoder = (lambda *_: load_encoder(cache_path)) if is_cached else fitting._tune_encoder
    with (
        patch.object(fitting, "_tune_encoder", tune_encoder),
        patch.object(fitting, "transfer_temperature", wraps=calibration.transfer_temperature) as transfer,
    ):
        classifier.fit(image_paths, labels)
    if cache_path and not is_cached:
        save_encoder(classifier.model_.encoder, cache_path)
    return partial(calibration.transfer_temperature, *transfer.call_args.args)


def measure_robustness(
    classifier: Classifier, test_set: TestSet, is_correct: np.ndarray, attack_count: int
) -> Metrics:
    images = torch.cat([sample.load_image() for sample in test_set.samples])
    noisy_images = add_noise(images, 0.15, torch.Generator().manual_seed(0))
    indices = test_set.sample_indices(attack_count)
    correct_indices = [index for index in indices if is_correct[index]]
    counts = count_robust_correct(
        classifier.to_module(), test_set.load_attack_sample, correct_indices, [2 / 255, 4 / 255]
    )
    return {
        "Noise 0.15": classifier.score(noisy_images, test_set.targets),
        "PGD-20 at 2/255": counts[0] / len(indices),
        "PGD-20 at 4/255": counts[1] / len(indices),
    }


def prepare_measurement(task: Task, mode: str, arguments: argparse.Namespace) -> Measurement:
    """Fit and encode once, and return the function from calibration constants to the task's metrics."""
    generator, class_count = np.random.default_rng(arguments.seed), task.targets.max() + 1
    members = (np.flatnonzero(task.targets == target) for target in generator.permutation(class_count))
    rows = np.stack([generator.permutation(indices)[: SHOT_COUNT + QUERY_COUNT] for indices in members])
    known_rows, ood_rows = np.split(rows, [min(MAX_CLASS_COUNT, math.ceil(2 * class_count / 3))])
    support, queries = np.split(known_rows, [SHOT_COUNT], axis=1)
    targets = build_targets(queries)

    cache_path = arguments.cache and arguments.cache / f"{task.name}-{mode}-{arguments.seed}.safetensors"
    classifier = Classifier(progress=False, **{mode: True})
    compute_prior = fit_with_cache(classifier, task.select_paths(support), build_targets(support), cache_path)
    model = classifier.model_
    paths = task.select_paths(queries) + task.select_paths(ood_rows[:, SHOT_COUNT:].T)[:OOD_COUNT]
    decoded = decode_examples(LabelledImages(paths, [0] * len(paths)), model.encoder.spec.size)
    features = encode_examples(model.get_engine(), decoded, model.support_set, with_views=False).features
    is_correct = model.score_features(features[: queries.size])[0].argmax(1).numpy() == targets

    encoded = EncodedTask(task, arguments.cache)
    default_model = fit_default_model(encoded.build_support_set(support))
    default_predictions = default_model.score_features(encoded.get_query_features(queries))[0].argmax(1)
    metrics = {
        "Default fit, clean": np.mean(default_predictions.numpy() == targets),
        "Clean": is_correct.mean(),
    }
    if arguments.attacked and mode == "robust":
        test_set = TestSet(decoded[: queries.size], targets.tolist(), [], 0, 0)
        metrics |= measure_robustness(classifier, test_set, is_correct, arguments.attacked)
    selection = select_head(model.support_set, model.head)

    def measure_calibration(constants: Constants) -> Metrics:
        with override_constants(constants):
            deviations = getattr(calibration, THRESHOLD_CONSTANTS[mode])
            config = calibration.CalibrationConfig(compute_prior(), deviations)
            calibrated = build_model(model.encoder, model.support_set, selection, config)
        logits, novelty = calibrated.score_features(features)
        overconfidence = float(logits[: queries.size].softmax(1).amax(1).mean()) - is_correct.mean()
        is_flagged = (novelty > 0).numpy()
        return metrics | {
            "Confidence less accuracy": overconfidence,
            "Absolute difference": abs(overconfidence),
            "Unknown images flagged": is_flagged[queries.size :].mean(),
            "Known images flagged": is_flagged[: queries.size].mean(),
        }

    return measure_calibration


def select_constants(measurements: list[tuple[str, Measurement]]) -> Constants:
    constants: Constants = {}
    for candidates, modes, metric, target in SEARCHES:
        measures = [measure for mode, measure in measurements if mode in modes]
        means = [fmean(measure(candidate)[metric] for measure in measures) for candidate in candidates]
        constants |= candidates[np.abs(np.array(means) - target).argmin()]
    return constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=Path, nargs="+")
    parser.add_argument("--tasks", nargs="*")
    parser.add_argument("--attacked", type=int, default=200, help="The number of queries to attack.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="A directory for the embeddings and the tuned encoders.")
    parser.add_argument("--as-shipped", action="store_true")
    arguments = parser.parse_args()
    tasks = [task for task in read_tasks(*arguments.roots) if task.name in (arguments.tasks or [task.name])]
    print_machine()
    measurements = {
        (task.name, mode): prepare_measurement(task, mode, arguments) for mode in MODES for task in tasks
    }
    constants = {}
    for excluded_name in [*(task.name for task in tasks), None]:
        others = [(mode, measure) for (name, mode), measure in measurements.items() if name != excluded_name]
        constants[excluded_name] = select_constants(others) if others and not arguments.as_shipped else {}
        scope = f"without {excluded_name}" if excluded_name else "on all tasks"
        print(f"Selected {scope}: {constants[excluded_name]}")
    for mode in MODES:
        columns = [measurements[task.name, mode](constants[task.name]) for task in tasks]
        print_header([f"--{mode}, %", *(task.name for task in tasks), "Mean"])
        for name in columns[0]:
            values = [100 * column[name] for column in columns]
            print_row(name, *(f"{value:.1f}" for value in [*values, fmean(values)]))


if __name__ == "__main__":
    main()

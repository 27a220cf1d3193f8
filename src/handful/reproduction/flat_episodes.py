"""FLAT in 5-way episodes: its Tables 4 and 5, and what the warp loss adds to `supervised`."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from handful.data.transforms import resize_images
from handful.datasets.dataset import Dataset
from handful.evaluation.metrics import compute_mean_and_interval
from handful.perturbations.warps import COEFFICIENT_NAMES, WarpConfig, warp_images
from handful.reproduction.study import (
    PUBLISHED,
    SHOTS,
    WITHOUT_WARP_LOSS,
    Row,
    Run,
    Score,
    Study,
    Table,
    Variant,
)
from handful.training.learner import Learner

_PAPER = PUBLISHED["flat"]
_WARP_IMAGE_COUNT, _WARP_BATCH_SIZE = 2000, 100


def build_episode_table(study: Study, paper_data: str) -> Table:
    """Start both runs from a network that was trained on the base classes, as the paper does."""
    study = study.scale_time_budget(1 / 3)
    overrides = WITHOUT_WARP_LOSS | {"network.branch": "shared"}
    (initial_run,) = study.train_variants([Variant("flat-mini-start", "flat-mini", overrides)])
    overrides = {"network.start": initial_run.directory.encoder_path.resolve()}
    variants = [
        Variant("flat-mini", "flat-mini", overrides),
        Variant("flat-mini-plain", "flat-mini", overrides | WITHOUT_WARP_LOSS),
    ]
    runs = study.scale_time_budget(2).train_variants(variants, equal_steps=True)
    test_set = study.open_split("test", initial_run.encoder.spec.size)
    rows = [
        {"Method": name} | study.score_shots(run, test_set, _PAPER["episodes"][name], finetune=True)
        for name, run in zip(("FLAT", "Imprinting+FT"), runs, strict=True)
    ]
    notes = [
        *study.describe_setup(paper_data, "WRN-28-10, 90 epochs"),
        study.describe_episodes(),
        f"Both start from one network: {initial_run.format_budget()}.",
    ]
    return Table("Fine-tuning in each episode", rows, notes)


def build_cross_dataset_table(study: Study, paper_data: str) -> Table:
    variants = [
        Variant("flat-cross", "flat-cross"),
        Variant("flat-cross-plain", "flat-cross", WITHOUT_WARP_LOSS),
    ]
    image_size = study.load_recipe(variants[0]).network.size
    test_set = replace(study, data=study.test_data, root=study.test_root).open_split("test", image_size)
    runs = study.train_variants(variants, equal_steps=True)
    rows: list[Row] = [
        {
            "Method": name,
            "Budget": run.format_budget(),
            "5-shot": study.compute_score(run, test_set, 5),
            "5-shot: paper": _PAPER["cross"][name],
        }
        for name, run in zip(("FLAT", "Without the warp loss"), runs, strict=True)
    ]
    notes = [
        *study.describe_setup(f"{paper_data} to cub", "ResNet-18, 85 epochs"),
        f"Tested on {len(test_set.classes)} classes of {test_set.name}.",
        study.describe_episodes(),
    ]
    return Table("Across data sets", rows, notes)


def build_warp_gain_table(study: Study, paper_data: str) -> Table:
    baseline = Variant("supervised", "supervised")
    variants = [Variant("flat", "flat"), baseline]
    flat_run, baseline_run = study.scale_time_budget(2 / 3).train_variants(variants, equal_steps=True)
    runs = {"With the warp loss": flat_run, "Without, equal steps": baseline_run}
    if study.minutes:
        (runs["Without, equal time"],) = study.scale_time_budget(1 / 3).train_variants([baseline])
    test_set, rows = study.open_split("test", flat_run.encoder.spec.size), []
    for name, run in runs.items():
        row: Row = {"Run": name, "Budget": run.format_budget()}
        for shot in SHOTS:
            flat_accuracies = study.evaluate_episodes(flat_run, test_set, shot)
            gains = np.subtract(flat_accuracies, study.evaluate_episodes(run, test_set, shot))
            row[f"{shot}-shot"] = study.compute_score(run, test_set, shot)
            row[f"{shot}-shot: FLAT's lead"] = (
                None if run is flat_run else Score(*compute_mean_and_interval(gains.tolist()))
            )
        rows.append(row)
    measure_errors = partial(_measure_warp_errors, flat_run, test_set, study.seed)
    errors = flat_run.measure_once([test_set.digest, "warps"], measure_errors)
    details = ", ".join(f"{name} {error:.2f}" for name, error in zip(COEFFICIENT_NAMES, errors, strict=True))
    notes = [
        *study.describe_setup("mini-imagenet", "a lead of 2.5 at one shot and 2.0 at five, after 90 epochs"),
        study.describe_episodes() + " Leads are on paired episodes.",
        f"Warp error on test images, where predicting the mean gives 1: {np.mean(errors):.2f} ({details}).",
    ]
    return Table("What the warp loss adds", rows, notes)


@torch.no_grad()
def compute_warp_errors(learner: Learner, images: Tensor, warps: WarpConfig, seed: int = 0) -> Tensor:
    """Return each coefficient's mean squared error, relative to that of predicting its mean."""
    homographies = warps.sample(len(images), torch.Generator().manual_seed(seed))
    targets, predictions = warps.compute_targets(homographies), []
    for batch, matrices in zip(
        images.split(_WARP_BATCH_SIZE), homographies.split(_WARP_BATCH_SIZE), strict=True
    ):
        batch = resize_images(batch, learner.encoder.spec.size)
        _, features = learner.embed_with_pairs(batch, {"warp": warp_images(batch, matrices)})
        predictions.append(learner.losses["warp"].decode(*features["warp"]))
    return (torch.cat(predictions) - targets).square().mean(0) / targets.square().mean(0)


def _measure_warp_errors(run: Run, test_set: Dataset, seed: int) -> list[float]:
    indices = torch.randperm(len(test_set.labels), generator=torch.Generator().manual_seed(seed))
    images, warps = test_set.images(indices[:_WARP_IMAGE_COUNT]), run.recipe.stages["classes"].warps
    return compute_warp_errors(run.directory.load_learner(), images, warps, seed).tolist()

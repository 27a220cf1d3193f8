"""Grouped cross-validation on the user's own examples, and the settings that it chooses."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from handful._utils.progress import track_progress
from handful._utils.torch_state import use_ieee_float32
from handful.classifier.scoring import (
    compute_scores,
    fit_head,
    fit_head_variants,
)
from handful.classifier.support_set import SupportSet
from handful.heads.base import Head, State

TEMPERATURES = torch.logspace(-1, 7, 65, base=2)
NO_FOLD = -1
_FOLD_COUNT = 5
_SELECTION_SAMPLE_COUNT = 1000
_MAX_COMPETING_CLASSES = 32
_ROWS_PER_CHUNK = 512
_ONE_SHOT_INTERMEDIATE_WEIGHT = 0.1
# Each weight of the intermediate layers, with the evidence in nats that it needs to be preferred.
_INTERMEDIATE_WEIGHTS = {0.0: 0.3, 0.25: 0.0, 1.0: 0.3}


class OutOfFoldScores(NamedTuple):
    """One row for each example, under a head that saw no image of its group."""

    indices: Tensor
    targets: Tensor
    groups: Tensor
    object_weights: Tensor  # The rows of one object sum to 1.
    predictions: Tensor
    margins: Tensor  # The scores of the strongest other classes less its own, descending.
    in_distribution_scores: Tensor  # For the closest class.

    @property
    def object_count(self) -> int:
        return round(float(self.object_weights.sum()))

    @property
    def weights(self) -> Tensor:
        """Return weights that sum to the number of objects, with the same sum for every class."""
        weights = self.object_weights / self.targets.bincount(self.object_weights)[self.targets]
        return weights * self.object_weights.sum() / weights.sum()

    @property
    def effective_count(self) -> float:
        """Return Kish's effective sample size, in which each group is one sample."""
        group_weights = self.groups.bincount(self.weights)
        return float(group_weights.sum() ** 2 / group_weights.square().sum())

    def select_rows(self, keep_mask: Tensor) -> "OutOfFoldScores | None":
        """Return the rows of the examples that `keep_mask` [examples] marks, or None if there are none."""
        row_mask = keep_mask[self.indices]
        return OutOfFoldScores(*(column[row_mask] for column in self)) if row_mask.any() else None

    def compute_log_losses(self, temperatures: Tensor = TEMPERATURES) -> Tensor:
        """Return each row's log loss [T, N] at each of `temperatures`."""
        log_odds = torch.stack([(self.margins * temperature).logsumexp(1) for temperature in temperatures])
        return F.softplus(log_odds)

    def compute_probabilities(self, temperature: Tensor) -> Tensor:
        """Return the probabilities [N, 1 + competing classes], the labelled class first."""
        return (temperature * F.pad(self.margins, (1, 0))).softmax(1)


class HeadSelection(NamedTuple):
    head: Head  # One of the requested head's variants.
    intermediate_weight: float
    scores: OutOfFoldScores | None  # None where no class can be cross-validated.


@use_ieee_float32()
def select_head(support_set: SupportSet, head: Head) -> HeadSelection:
    has_intermediates, variants = len(support_set.layer_dims) > 1, head.get_variants()
    folds = assign_folds(support_set)
    if folds.max() == NO_FOLD:
        return HeadSelection(variants[-1], _ONE_SHOT_INTERMEDIATE_WEIGHT * has_intermediates, None)

    masks = [folds == fold for fold in folds[folds != NO_FOLD].unique()]
    fold_sizes = torch.stack([support_set.object_weights[mask].sum() for mask in masks])
    selection_fold_count = int((fold_sizes.cumsum(0) < _SELECTION_SAMPLE_COUNT).sum()) + 1
    # Each fold's scores, by the variant's index and the weight of the intermediate layers.
    trials: dict[tuple[int, float], list[OutOfFoldScores]] = defaultdict(list)
    rounds = list(
        product(_INTERMEDIATE_WEIGHTS if has_intermediates else [0.0], masks[:selection_fold_count])
    )
    for weight, mask in track_progress(rounds, "Tuning", len(rounds)):
        for index, state in enumerate(fit_head_variants(support_set, variants, weight, mask)):
            trials[index, weight].append(score_fold(variants[index], state, support_set, mask))

    candidates = list(trials)
    penalties = torch.tensor([_INTERMEDIATE_WEIGHTS[weight] for _, weight in candidates])
    losses = torch.stack(list(map(_compute_fold_losses, trials.values())))  # [candidates, folds, T]

    def select_best(summed_losses: Tensor) -> tuple[int, float]:
        return candidates[int((summed_losses.amin(1) + penalties).argmin())]

    total_losses = losses.sum(1)
    best = select_best(total_losses)
    # A fold is reported under the settings that the other folds choose, which removes the selection bias.
    parts = [
        trials[select_best(total_losses - fold_losses) if losses.shape[1] > 1 else best][fold_index]
        for fold_index, fold_losses in enumerate(losses.unbind(1))
    ]
    head, weight = variants[best[0]], best[1]
    for mask in track_progress(masks[len(parts) :], "Validating", len(masks) - len(parts)):
        parts.append(score_fold(head, fit_head(support_set, head, weight, mask), support_set, mask))
    return HeadSelection(head, weight, concatenate_scores(parts))


def _compute_fold_losses(parts: list[OutOfFoldScores]) -> Tensor:
    """Return each fold's summed log loss [folds, T], with the class weights of all folds together."""
    scores = concatenate_scores(parts)
    losses = scores.compute_log_losses(TEMPERATURES[::2]) * scores.weights
    return torch.stack([part.sum(1) for part in losses.split([len(part.indices) for part in parts], 1)])


def assign_folds(support_set: SupportSet) -> Tensor:
    """Return each example's fold, or NO_FOLD. A group is in one fold, and no fold holds a whole class.

    The result depends on the pixels and not on the order of the examples.
    """
    targets, groups = support_set.targets.tolist(), support_set.groups.tolist()
    object_counts, is_estimable = support_set.object_counts.tolist(), support_set.is_estimable.tolist()
    conflicting = {groups[index] for indices in support_set.conflicts for index in indices}
    classes_by_group: dict[int, set[int]] = defaultdict(set)
    for index in support_set.content_order.tolist():
        classes_by_group[groups[index]].add(targets[index])
    fold_by_group = [NO_FOLD] * len(classes_by_group)
    assigned: Counter[tuple[int, int]] = Counter()  # Objects by class and fold.
    for group, classes in classes_by_group.items():
        if group in conflicting or not any(is_estimable[target] for target in classes):
            continue
        loads = {
            fold: sum(assigned[target, fold] for target in classes)
            for fold in range(_FOLD_COUNT)
            if all(assigned[target, fold] + 1 < object_counts[target] for target in classes)
        }
        fold_by_group[group] = min(loads, key=loads.__getitem__, default=NO_FOLD)
        assigned.update((target, fold_by_group[group]) for target in classes)
    return torch.tensor(fold_by_group)[support_set.groups]


def score_fold(head: Head, state: State, support_set: SupportSet, mask: Tensor) -> OutOfFoldScores:
    def score_chunk(indices: Tensor) -> OutOfFoldScores:
        scores, targets = (
            compute_scores(head, state, support_set.clean_features[indices]),
            support_set.targets[indices, None],
        )
        margins = (scores.class_scores - scores.class_scores.gather(1, targets)).scatter_(
            1, targets, -torch.inf
        )
        return OutOfFoldScores(
            indices,
            targets[:, 0],
            support_set.groups[indices],
            support_set.object_weights[indices],
            scores.class_scores.argmax(1),
            margins.topk(min(_MAX_COMPETING_CLASSES, margins.shape[1] - 1)).values,
            scores.compute_in_distribution_scores().amax(1),
        )

    return concatenate_scores(map(score_chunk, mask.nonzero()[:, 0].split(_ROWS_PER_CHUNK)))


def concatenate_scores(parts: Iterable[OutOfFoldScores]) -> OutOfFoldScores:
    return OutOfFoldScores(*map(torch.cat, zip(*parts, strict=True)))

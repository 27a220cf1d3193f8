"""An accuracy with every setting that produced it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Result:
    """What [`Evaluator.run`][handful.Evaluator.run] returns. Accuracies are in percent.

    Attributes:
        by_episode: Each episode's accuracy, under the perturbation if there is one.
        clean_accuracy: The mean accuracy without the perturbation.
        displacement: The mean distance that it moved a query's embedding, relative to the embedding's norm.
        settings: Everything that produced the result. `resolved_head` names the head that ran.

    Example:
        ```python
        result = evaluator.run("prototype")
        print(result.accuracy, result.ci95, result.settings["resolved_head"])
        ```
    """

    by_episode: list[float] = field(repr=False)
    clean_accuracy: float
    displacement: float
    settings: dict[str, Any]

    @property
    def accuracy(self) -> float:
        """The mean of `by_episode`."""
        return fmean(self.by_episode)

    @property
    def ci95(self) -> float | None:
        """The half-width of the 95% interval over episodes, or None for one episode."""
        return compute_mean_and_interval(self.by_episode)[1]

    def as_dict(self) -> dict[str, Any]:
        """Return the metrics and the settings, as `evaluate --json` prints them.

        Example:
            ```python
            print(json.dumps(result.as_dict()))
            ```
        """
        metrics = {"accuracy": self.accuracy, "ci95": self.ci95, "clean_accuracy": self.clean_accuracy}
        return metrics | {"displacement": self.displacement} | self.settings

    @property
    def formatted_accuracy(self) -> str:
        return f"{self.accuracy:.2f}" + ("" if self.ci95 is None else f" ± {self.ci95:.2f}")

    def format_settings(self, include_notes: bool = True) -> list[str]:
        settings = self.settings
        lines = [
            "Data: {data}, {split} split, {classes} classes, {images} images of {image_size} pixels",
            "Episodes: {episodes}, {way}-way {shot}-shot, {queries} queries a class, seed {seed}",
            "Encoder: {encoder} at {encoder_size} pixels, {precision} on {device}",
            "Head: {resolved_head}"
            + " (in the whole classifier of `fit`)" * settings["classifier"]
            + " (transductive)" * settings["transductive"]
            + " (learnt variances)" * settings["learnt_variances"],
        ]
        if settings["transfer_from"]:
            lines.append("Attacks were made on: {transfer_from}")
        if settings["partial"]:
            lines.append("PARTIAL DATA: not comparable with published figures.")
        if settings["trained_classes"]:
            lines.append("NOT FEW-SHOT: the encoder was trained on {trained_classes} of these classes.")
        return [line.format(**settings) for line in lines] + settings["notes"] * include_notes


def build_result(
    is_correct: Tensor, is_clean_correct: Tensor, displacement: float, settings: dict[str, Any]
) -> Result:
    """Return the result of the outcomes [episodes, queries] with and without the perturbation."""
    if settings["attack"]:  # An attacker may leave a query that is already wrong as it is.
        is_correct = is_correct & is_clean_correct
    return Result(
        compute_accuracies(is_correct), fmean(compute_accuracies(is_clean_correct)), displacement, settings
    )


def concatenate_results(results: Sequence[Result]) -> Result:
    """Return one result from `results` of equally many episodes."""
    return Result(
        [accuracy for result in results for accuracy in result.by_episode],
        fmean(result.clean_accuracy for result in results),
        fmean(result.displacement for result in results),
        results[0].settings,
    )


def compute_accuracies(is_correct: Tensor) -> list[float]:
    """Return each episode's accuracy in percent, from the outcomes [episodes, queries]."""
    return (100 * is_correct.double().mean(1)).tolist()


def compute_mean_and_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean and the half-width of its 95% interval. One value has no interval."""
    interval = 1.96 * float(np.std(values, ddof=1)) / len(values) ** 0.5 if len(values) > 1 else None
    return fmean(values), interval

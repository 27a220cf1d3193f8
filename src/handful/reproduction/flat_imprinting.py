"""FLAT's Tables 1 to 3 and Figure 4: novel classes added to a classifier of base classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from handful._utils.file_kinds import FIGURE
from handful._utils.filesystem import open_atomic_writer
from handful.datasets.dataset import Dataset
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.heads.base import normalize_vectors
from handful.reproduction.study import PUBLISHED, WITHOUT_WARP_LOSS, Row, Run, Study, Table, Variant
from handful.training.callbacks import Callback, TrainingState, compute_event_steps
from handful.training.finetuning import CosineClassifier, compute_embeddings, finetune, imprint_weights
from handful.training.sampling import get_image_size, split_base_and_novel

Setting = Literal["all", "novel", "transfer"]

_PAPER = PUBLISHED["flat"]
_PAPER_BUDGET = "InceptionV1, 300 epochs of pretraining and 140 of fine-tuning"
_CURVE_SHOTS, _CURVE_POINT_COUNT = (1, 2), 10
_VARIANTS = [
    Variant("flat-cub", "flat-cub"),
    Variant("flat-cub-plain", "flat-cub", WITHOUT_WARP_LOSS),
    Variant(
        "flat-cub-augmented", "flat-cub", WITHOUT_WARP_LOSS | {"stages.classes.views": ["clean", "warped"]}
    ),
]
_TITLES = {
    "all": "Base and novel test images, among all classes",
    "novel": "Novel test images, among all classes",
    "transfer": "Novel test images, among the novel classes",
}


class _Method(NamedTuple):
    variant_index: int
    imprint: bool = True
    finetune: bool = True


_METHODS = {
    "Rand+FT": _Method(1, imprint=False),
    "Imprinting": _Method(1, finetune=False),
    "Imprinting+FT": _Method(1),
    "Proj-transform+FT": _Method(2),
    "FLAT": _Method(0),
}


@dataclass(frozen=True)
class ImprintingTask:
    """The base classes come first in both data sets."""

    train_set: Dataset
    test_set: Dataset
    base_count: int
    seed: int

    @classmethod
    def from_study(cls, study: Study) -> Self:
        dataset = study.open_split("all", get_image_size(study.load_recipe(_VARIANTS[0])))
        base_classes, novel_classes = split_base_and_novel(dataset.classes)
        splits = dataset.select_classes(base_classes + novel_classes).split_by_image()
        if len(base_classes) < 2 or min(len(np.unique(split.labels)) for split in splits) < len(
            dataset.classes
        ):
            raise HandfulError("This table needs four classes, each with a training image and a test image.")
        return cls(*splits, len(base_classes), study.seed)

    def filter_shots(self, shots: Sequence[int]) -> list[int]:
        max_shot = np.bincount(self.train_set.labels)[self.base_count :].min()
        return [shot for shot in shots if shot <= max_shot]

    def select_examples(self, shot: int) -> Dataset:
        """Return all training images of the base classes, and `shot` of each novel class."""
        is_base = self.train_set.labels < self.base_count
        return self.train_set.select_rows(is_base | (self.train_set.compute_ranks(self.seed) < shot))

    def select_novel_classes(self, dataset: Dataset) -> Dataset:
        return dataset.select_classes(dataset.classes[self.base_count :])


@dataclass
class ImprintingCurve(Callback):
    """Logs the accuracy of imprinting on the novel test images during pretraining, for Figure 4."""

    task: ImprintingTask

    def on_step_end(self, state: TrainingState) -> None:
        if state.step not in compute_event_steps(range(state.step_count), _CURVE_POINT_COUNT):
            return
        task, encoder = self.task, state.copy_encoder()
        base = CosineClassifier.from_loss(state.copy_loss("classes"))
        test_set = task.test_set.select_rows(task.test_set.labels >= task.base_count)
        for shot in task.filter_shots(_CURVE_SHOTS):
            classifier = imprint_weights(encoder, task.select_examples(shot), base)
            state.metrics[f"imprinting_{shot}"] = _compute_accuracy(
                _check_predictions(encoder, classifier, test_set)
            )


def build_setting_table(study: Study, paper_data: str, setting: Setting) -> Table:
    task = ImprintingTask.from_study(study)
    runs, rows, is_transfer = _pretrain_variants(study, task), [], setting == "transfer"
    for name, method in _METHODS.items():
        run, published = runs[method.variant_index], _PAPER["settings"][setting].get(name)
        row: Row = {"Method": name}
        results = []
        for index, shot in enumerate(task.filter_shots(_PAPER["shots"])):
            accuracies = run.measure_once(
                [task.test_set.digest, name, shot, is_transfer, run.recipe.finetune],
                partial(_evaluate_method, run, task, method, shot, is_transfer),
            )
            row |= {f"K={shot}": accuracies[setting], f"K={shot}: paper": published and published[index]}
            results.append(accuracies)
        if setting == "all":
            before = run.measure_once(
                [task.test_set.digest, "base"], partial(_evaluate_base_classifier, run, task)
            )
            row |= {"Base, before": before, "Base, after K=1": results[0]["base"]}
        rows.append(row)
    return Table(_TITLES[setting], rows, _build_notes(study, paper_data, task, runs))


def build_curve_table(study: Study, paper_data: str) -> Table:
    from matplotlib.figure import Figure

    task = ImprintingTask.from_study(study)
    runs, shots = _pretrain_variants(study, task), task.filter_shots(_CURVE_SHOTS)
    batch_size = runs[0].recipe.stages["classes"].batch_size
    steps_per_epoch = max(1, int((task.train_set.labels < task.base_count).sum()) // batch_size)
    logs = {
        label: [entry for entry in run.directory.log.read_rows() if "imprinting_1" in entry]
        for label, run in zip(("FLAT", "Without"), runs, strict=False)
    }
    epochs = [round(entry["step"] / steps_per_epoch, 1) for entry in logs["FLAT"]]
    rows: list[Row] = [{"Epochs": epoch} for epoch in epochs]
    figure = Figure(figsize=(4 * len(shots), 3.2), layout="constrained")
    for shot, axes in zip(shots, figure.subplots(1, len(shots), squeeze=False)[0], strict=True):
        for label, log in logs.items():
            accuracies = [entry[f"imprinting_{shot}"] for entry in log]
            axes.plot(epochs, accuracies, marker="o", label=label)
            for row, accuracy in zip(rows, accuracies, strict=True):
                row[f"{label}, K={shot}"] = accuracy
        axes.set(title=f"K = {shot}", xlabel="pretraining epochs", ylabel="accuracy, %")
        axes.legend()
    with open_atomic_writer(study.output_directory / "flat-figure-4.png", FIGURE) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=130)
    notes = [*_build_notes(study, paper_data, task, runs), "The paper plots its curves without figures."]
    return Table("Imprinting during pretraining: novel test images, among all classes", rows, notes)


def _pretrain_variants(study: Study, task: ImprintingTask) -> list[Run]:
    return study.train_variants(_VARIANTS, equal_steps=True, callbacks=[ImprintingCurve(task)])


def _evaluate_method(
    run: Run, task: ImprintingTask, method: _Method, shot: int, is_transfer: bool
) -> dict[str, float]:
    encoder, examples, test_set = run.encoder, task.select_examples(shot), task.test_set
    base = None if is_transfer else _load_base_classifier(run)
    if is_transfer:
        examples, test_set = task.select_novel_classes(examples), task.select_novel_classes(test_set)
    if method.finetune:
        config = replace(run.recipe.finetune, imprint=method.imprint)
        encoder, classifier = finetune(encoder, examples, config, base, task.seed)
    else:
        classifier = imprint_weights(encoder, examples, base)
    is_correct = _check_predictions(encoder, classifier, test_set)
    if is_transfer:
        return {"transfer": _compute_accuracy(is_correct)}
    is_base = test_set.labels < task.base_count
    subsets = {"all": is_correct, "novel": is_correct[~is_base], "base": is_correct[is_base]}
    return {name: _compute_accuracy(subset) for name, subset in subsets.items()}


def _load_base_classifier(run: Run) -> CosineClassifier:
    return CosineClassifier.from_loss(run.directory.load_learner().losses["classes"])


def _evaluate_base_classifier(run: Run, task: ImprintingTask) -> float:
    test_set = task.test_set.select_rows(task.test_set.labels < task.base_count)
    return _compute_accuracy(_check_predictions(run.encoder, _load_base_classifier(run), test_set))


def _check_predictions(
    encoder: Encoder, classifier: CosineClassifier, test_set: Dataset
) -> NDArray[np.bool_]:
    scores = compute_embeddings(encoder, test_set) @ normalize_vectors(classifier.weights).T
    return scores.argmax(1).numpy() == test_set.labels


def _compute_accuracy(is_correct: NDArray[np.bool_]) -> float:
    return round(100 * float(is_correct.mean()), 1)


def _build_notes(study: Study, paper_data: str, task: ImprintingTask, runs: list[Run]) -> list[str]:
    novel_count = len(task.test_set.classes) - task.base_count
    return [
        *study.describe_setup(paper_data, _PAPER_BUDGET),
        f"{task.base_count} base and {novel_count} novel classes, {len(task.test_set.labels):,} test images.",
        "The examples are one seeded draw, of which a smaller K takes the first.",
        f"Pretraining with the warp loss: {runs[0].format_budget()}. Without: {runs[1].format_budget()}.",
    ]

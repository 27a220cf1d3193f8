"""The Python interface, with scikit-learn's conventions."""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from handful import defaults
from handful._utils.progress import show_progress
from handful._utils.tensor_file import deserialize_tensor_file
from handful._utils.torch_state import use_torch_defaults
from handful.classifier.fitting import fit_model
from handful.classifier.model import Model
from handful.classifier.prediction import Prediction
from handful.classifier.serialization import deserialize_model, load_model, save_model, serialize_model
from handful.classifier.summary import Summary, format_conflicts, format_summary
from handful.data.in_memory import (
    Images,
    accept_scikit_learn_names,
    collect_images,
    collect_labelled_images,
    iterate_images,
)
from handful.data.labels import normalize_label, validate_label
from handful.encoders.files import EncoderSource
from handful.errors import UnreadableImageError, emit_warnings
from handful.heads.base import Head
from handful.heads.registry import HEADS
from handful.training.recipe import Finetuning
from handful.training.tuning_config import build_tuning_config

_MAX_STREAM_LOOKAHEAD = 32  # Frames that are taken from a generator before the first has its prediction.
_update_lock = threading.RLock()  # Each update uses every core, so one lock serves all classifiers.


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """An image classifier from a few examples of each class. It is a scikit-learn estimator.

    Args:
        encoder: A timm model name, a registered backbone's name, a file that handful wrote, an
            [`Encoder`][handful.Encoder], or any `nn.Module` together with `size`. `fit` copies a module.
        head: A [`Head`][handful.Head], or the name of one. It must not be transductive.
        weights: A local weights file for a named encoder, in place of the download.
        size: The side in pixels that images are resized to. The default is the encoder's own.
        progress: Whether to show progress bars in a terminal or notebook.
        finetune: Whether to train the encoder on the examples first, or a `Finetuning` with other settings.
        robust: Whether to train the encoder against attacks and noise first.
        epsilon: The size of those attacks on pixels in [0, 1]. The default is 2/255.
        minutes: How long to train for `robust`, in place of a fixed number of steps.

    Example:
        ```python
        model = handful.Classifier().fit("photos/")
        print(model.describe())
        print(model.predict("new/"))
        ```
    """

    def __init__(
        self,
        encoder: EncoderSource = defaults.ENCODER,
        head: str | Head = defaults.HEAD,
        weights: str | PathLike[str] | None = None,
        size: int | None = None,
        progress: bool = True,
        finetune: bool | Finetuning = False,
        robust: bool = False,
        epsilon: float | None = None,
        minutes: float | None = None,
    ) -> None:
        self.encoder = encoder
        self.head = head
        self.weights = weights
        self.size = size
        self.progress = progress
        self.finetune = finetune
        self.robust = robust
        self.epsilon = epsilon
        self.minutes = minutes

    @accept_scikit_learn_names
    def fit(
        self,
        images: Images,
        labels: Iterable[Any] | None = None,
        groups: Iterable[Any] | None = None,
        *,
        unlabelled: "Images | None" = None,
        validation: "Images | tuple[Images, Iterable[Any]] | None" = None,
        skip_unreadable: bool = False,
    ) -> Self:
        """Encode the examples, choose the head's settings by cross-validation, and calibrate.

        Args:
            images: N images, or a source that holds its own labels: the path of a directory of class
                directories, of a label list or of a Parquet file, a DataFrame, or a data set.
            labels: N labels, as text or numbers. A source that holds its own needs none.
            groups: N names of the objects that the images show. Without them, repeated shots are detected.
            unlabelled: More images for `robust` to train on.
            validation: A labelled source, or a pair of images and labels. It only measures the result.
            skip_unreadable: Whether to warn of unreadable images and go on, instead of raising an error.

        Example:
            ```python
            model = Classifier().fit(["a1.jpg", "a2.jpg", "b1.jpg", "b2.jpg"], ["a", "a", "b", "b"])
            ```
        """
        tuning = build_tuning_config(self.finetune, self.robust, self.epsilon, self.minutes)
        with self._enter_call():
            data, validation_data = collect_labelled_images(images, labels, groups), None
            if validation is not None:
                source, targets = validation if isinstance(validation, tuple | list) else (validation, None)
                validation_data = collect_labelled_images(
                    source, targets, held_out=True, known_classes=data.labels
                )
            self.model_ = fit_model(
                data,
                self.encoder,
                self.head,
                weights=self.weights,
                size=self.size,
                tuning=tuning,
                unlabelled=None if unlabelled is None else collect_images(unlabelled),
                validation=validation_data,
                skip_unreadable=skip_unreadable,
            )
        self._warn_of_conflicts()
        return self

    @accept_scikit_learn_names
    def add(
        self,
        images: Images,
        labels: Iterable[Any] | None = None,
        groups: Iterable[Any] | None = None,
        *,
        skip_unreadable: bool = False,
    ) -> Self:
        """Add examples of old classes or new ones. A known image moves to the class that it is given.

        Args:
            images: N images, or a labelled source, as in `fit`.
            labels: N labels, or one for all.
            groups: N names of the objects that the images show.
            skip_unreadable: Whether to warn of unreadable images and go on.

        Example:
            ```python
            model.add(["rust1.jpg", "rust2.jpg"], "rust")
            ```
        """
        data = collect_labelled_images(images, labels, groups, known_classes=self.get_model().classes)
        with _update_lock, self._enter_call():
            self.model_ = self.get_model().add_examples(data, skip_unreadable)
        self._warn_of_conflicts()
        return self

    def remove(self, *labels: Any) -> Self:
        """Remove classes with their examples.

        Args:
            *labels: The classes. At least two others must remain.

        Example:
            ```python
            model.remove("dent")
            ```
        """
        with _update_lock, self._enter_call():
            self.model_ = self.get_model().remove_classes([validate_label(label, 0) for label in labels])
        return self

    @accept_scikit_learn_names
    def predict(self, images: Images) -> NDArray[Any]:
        """Return the most probable label of each image, `[N]`.

        Args:
            images: One image, N images, or the path of a directory or list of them.

        Example:
            ```python
            labels = model.predict(["new/a.jpg", "new/b.jpg"])
            ```
        """
        model = self.get_model()
        predictions = self._iterate_predictions(model, images)
        return _build_class_array(model)[
            [int(prediction.probabilities.argmax()) for prediction in predictions]
        ]

    @accept_scikit_learn_names
    def predict_proba(self, images: Images) -> NDArray[np.float64]:
        """Return calibrated probabilities `[N, class_count]`, in the order of `classes_`.

        Args:
            images: As in `predict`.

        Example:
            ```python
            confidences = model.predict_proba("new/").max(axis=1)
            ```
        """
        model = self.get_model()
        rows = [prediction.probabilities for prediction in self._iterate_predictions(model, images)]
        return np.array(rows).reshape(-1, len(model.classes))

    @accept_scikit_learn_names
    def classify(self, images: Images) -> list[Prediction]:
        """Return a [`Prediction`][handful.Prediction] for each image, with its confidence and `unknown` flag.

        Args:
            images: As in `predict`.

        Example:
            ```python
            for prediction in model.classify("new/"):
                print(prediction.path, prediction.label, prediction.unknown)
            ```
        """
        return list(self._iterate_predictions(self.get_model(), images))

    def stream(self, images: Images) -> Iterator[Prediction | UnreadableImageError]:
        """Yield predictions one at a time. An unreadable image yields its error instead of raising it.

        Args:
            images: As in `predict`. A generator may be endless: at most 32 frames are taken ahead.

        Example:
            ```python
            for result in model.stream("new/"):
                print(result.reason if isinstance(result, handful.UnreadableImageError) else result.label)
            ```
        """
        sources = iterate_images(images)
        return self.get_model().predict(sources, None if isinstance(sources, list) else _MAX_STREAM_LOOKAHEAD)

    @accept_scikit_learn_names
    def transform(self, images: Images) -> NDArray[np.float32]:
        """Return the encoder's embeddings `[N, embedding_dim]`, which are not normalised.

        Args:
            images: As in `predict`.

        Example:
            ```python
            embeddings = model.transform("new/")
            ```
        """
        model = self.get_model()
        with show_progress(self.progress):
            rows = [embedding.numpy() for embedding in model.embed_images(iterate_images(images))]
        return np.array(rows, np.float32).reshape(-1, model.support_set.layer_dims[0])

    @accept_scikit_learn_names
    def score(self, images: Images, labels: Iterable[Any] | None = None, sample_weight: Any = None) -> float:
        """Return the fraction of the images that get their label.

        Args:
            images: N images, or a labelled source, as in `fit`.
            labels: N labels.
            sample_weight: N weights.

        Example:
            ```python
            accuracy = model.score("other-photos/")
            ```
        """
        model = self.get_model()
        if isinstance(images, str | PathLike) and labels is not None:
            images = collect_images(images)
        data = collect_labelled_images(images, labels, held_out=True, known_classes=model.classes)
        with show_progress(self.progress):
            predicted = [normalize_label(prediction.label) for prediction in model.classify(data.images)]
        return float(
            accuracy_score(list(map(normalize_label, data.labels)), predicted, sample_weight=sample_weight)
        )

    @property
    def classes_(self) -> NDArray[Any]:
        """The labels, sorted, `[class_count]`."""
        return _build_class_array(self.get_model())

    @property
    def summary_(self) -> Summary:
        """What cross-validation found, as a [`Summary`][handful.Summary]."""
        return self.get_model().summary

    def describe(self) -> str:
        """Return the summary that `handful fit` prints.

        Example:
            ```python
            print(model.describe())
            ```
        """
        model = self.get_model()
        return "\n".join(format_summary(model.summary, model.support_set))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model file, which [`load`][handful.load] opens. It holds no images and no code.

        Args:
            path: The file to write.

        Example:
            ```python
            model.save("model.safetensors")
            ```
        """
        with use_torch_defaults():
            save_model(self.get_model(), Path(path))

    def to_module(self) -> torch.nn.Module:
        """Return a differentiable float32 copy of the whole classifier.

        It maps images `[N, 3, H, W]` in [0, 1] to calibrated logits `[N, class_count]`.

        Example:
            ```python
            logits = model.to_module()(torch.rand(4, 3, 224, 224))
            ```
        """
        with use_torch_defaults():
            return copy.deepcopy(self.get_model().strip_examples())

    def get_model(self) -> Model:
        check_is_fitted(self)
        return self.model_

    def __getstate__(self) -> dict[str, Any]:
        """A fitted classifier is pickled as its model file, whose encoder replaces any path.

        A user's component may be unregistered, so a model with one is pickled as objects, without paths.
        """
        state = dict(super().__getstate__())
        if model := state.get("model_"):
            is_built_in = not model.encoder.spec.is_custom and model.head.name in HEADS.built_in_names
            state["model_"] = serialize_model(model) if is_built_in else _strip_paths(model)
            if self.weights or self.encoder != model.encoder.spec.name:
                state |= {"encoder": None, "weights": None, "size": None}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(content := state.get("model_"), bytes):
            with use_torch_defaults():
                self.model_ = deserialize_model(deserialize_tensor_file(content))
        if state["encoder"] is None:
            self.encoder = self.model_.encoder

    def _warn_of_conflicts(self) -> None:
        if lines := format_conflicts(self.get_model().support_set):
            emit_warnings("\n".join(lines))

    @contextmanager
    def _enter_call(self) -> Iterator[None]:
        with show_progress(self.progress), use_torch_defaults():
            yield

    def _iterate_predictions(self, model: Model, images: Images) -> Iterator[Prediction]:
        with show_progress(self.progress):
            yield from model.classify(iterate_images(images))


@use_torch_defaults()
def load(path: str | PathLike[str]) -> Classifier:
    """Open a model file as a fitted [`Classifier`][handful.Classifier].

    It needs no network, and runs no code from the file.

    Args:
        path: The file. A backbone or head of your own that it uses must be registered first. The file is
            also the encoder of any later `fit`.

    Example:
        ```python
        print(handful.load("model.safetensors").predict("new/"))
        ```
    """
    model = load_model(Path(path))
    classifier = Classifier(encoder=str(Path(path).resolve()), head=model.head.name)
    classifier.model_ = model
    return classifier


def _build_class_array(model: Model) -> NDArray[Any]:
    is_mixed = len({isinstance(label, str) for label in model.classes}) > 1
    return np.array(model.classes, dtype=object if is_mixed else None)


def _strip_paths(model: Model) -> Model:
    examples = [
        replace(example, name=example.file_name, location=None) for example in model.support_set.examples
    ]
    issues = [replace(issue, path=examples[issue.example_index].name) for issue in model.summary.label_issues]
    stripped = copy.copy(model)
    stripped.support_set = replace(model.support_set, examples=examples)
    stripped.summary = replace(model.summary, label_issues=issues)
    return stripped

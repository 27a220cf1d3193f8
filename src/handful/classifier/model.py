"""A fitted classifier: its one forward pass, and the operations that every interface shares."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful._utils.torch_state import use_ieee_float32
from handful.classifier.calibration import CalibrationConfig, build_temperature_prior, calibrate_scores
from handful.classifier.features import compute_features
from handful.classifier.model_selection import HeadSelection, select_head
from handful.classifier.prediction import Prediction, raise_unreadable
from handful.classifier.scoring import compute_scores, fit_head
from handful.classifier.summary import Summary, build_summary
from handful.classifier.support_set import SupportSet, describe_repeats, extend_support_set
from handful.data.decoding import ImageInput, get_image_name, try_decode_image
from handful.data.labels import Label, LabelledImages, check_classes, normalize_label
from handful.data.sources import drop_unreadable
from handful.encoders.encoder import Encoder
from handful.errors import (
    HandfulError,
    UnreadableImageError,
    emit_warnings,
    format_suggestion,
    suggest_skipping,
)
from handful.heads.base import Head, State
from handful.inference.engine import InferenceEngine, create_engine, map_batches

R = TypeVar("R")
IndexedImage = tuple[int, ImageInput]  # The index names an image that has no path.

_INT8_MARGIN_ERROR = 0.02  # The standard deviation that int8 adds to the margin between two class scores.
_SCORING_BATCH_SIZE = 32  # Beside a small encoder, reading the head's matrices for each row costs the most.


class Model(nn.Module):
    """Float images [N, 3, H, W] in [0, 1] to calibrated logits [N, C]. A change returns a new model.

    Its buffers are the `state` that `scoring` and `calibration` describe.
    """

    temperature: Tensor
    score_weights: Tensor
    thresholds: Tensor

    def __init__(
        self,
        encoder: Encoder,
        head: Head,
        state: State,
        support_set: SupportSet,
        summary: Summary,
        intermediate_weight: float,
        calibration_config: CalibrationConfig,
        engine: InferenceEngine | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.classes, self.training = encoder, head, support_set.classes, False
        for name, tensor in state.items():
            self.register_buffer(name, tensor)
        self.support_set, self.summary = support_set, summary
        self.intermediate_weight, self.calibration_config = intermediate_weight, calibration_config
        self.format_version: int | None = None  # Of the file that it was loaded from.
        self._engine = engine

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_outputs(images)[0]

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.score_features(compute_features(self.encoder, images))

    def score_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, C], and the novelty [N], which is above 0 for an image of no known class."""
        scores = compute_scores(self.head, self.get_state(), features)
        novelty = (self.thresholds - scores.compute_in_distribution_scores(self.score_weights)).amin(1)
        return self.temperature * scores.class_scores, novelty

    def predict(
        self, images: Iterable[ImageInput], max_lookahead: int | None = None
    ) -> Generator[Prediction | UnreadableImageError, None, None]:
        """Yield one result for each image, in order, as soon as it is ready."""
        return self._map_images(self.predict_batch, images, "Labelling", max_lookahead)

    def classify(self, images: Iterable[ImageInput]) -> Iterator[Prediction]:
        """Yield the same, but raise the error of an unreadable image."""
        return raise_unreadable(self.predict(images))

    def predict_batch(self, batch: Sequence[IndexedImage]) -> list[Prediction | UnreadableImageError]:
        """Decode, encode and score one batch on the calling thread."""

        def predict_pixels(pixels: Tensor, names: list[str]) -> list[Prediction]:
            features = self.get_engine().run(compute_features, pixels)
            return self.predict_features(features, names, lambda index: pixels[[index]])

        return self._process_readable(batch, predict_pixels)

    @use_ieee_float32()
    def predict_features(
        self, features: Tensor, names: Sequence[str], load_image: Callable[[int], Tensor]
    ) -> list[Prediction]:
        """Score `features` [N, D]. A decision too close for int8 is repeated on `load_image(index)`."""
        engine, predictions = self.get_engine(), []
        # In padded batches of one size, for the same reason as the engine's.
        size = _SCORING_BATCH_SIZE if 2 * engine.batch_size >= _SCORING_BATCH_SIZE else 1
        outputs = map(self.score_features, F.pad(features, (0, 0, 0, -len(features) % size)).split(size))
        all_logits, all_novelty = (torch.cat(parts)[: len(features)] for parts in zip(*outputs, strict=True))
        for index, (name, logits, novelty) in enumerate(zip(names, all_logits, all_novelty, strict=True)):
            if (
                engine.precision == "int8"
                and -logits.topk(2).values.diff() < _INT8_MARGIN_ERROR * self.temperature
            ):
                exact_features = engine.get_fallback_engine().run(compute_features, load_image(index))
                logits, novelty = (output[0] for output in self.score_features(exact_features))
            probabilities = logits.double().softmax(0).numpy()
            label, confidence = self.classes[int(probabilities.argmax())], float(probabilities.max())
            predictions.append(
                Prediction(name, label, confidence, bool(novelty > 0), float(novelty), probabilities)
            )
        return predictions

    def embed_images(self, images: Iterable[ImageInput]) -> Iterator[Tensor]:
        """Yield the encoder's embedding of each image, without any log-variances."""

        def embed_pixels(pixels: Tensor, _: list[str]) -> list[Tensor]:
            return list(self.get_engine().run(Encoder.forward, pixels)[:, : self.support_set.layer_dims[0]])

        return raise_unreadable(
            self._map_images(lambda batch: self._process_readable(batch, embed_pixels), images, "Encoding")
        )

    @suggest_skipping()
    def add_examples(self, data: LabelledImages, skip_unreadable: bool = False) -> "Model":
        """Return a model with more examples. A known image moves to the class that it is given."""
        data = drop_unreadable(data) if skip_unreadable else data
        update = extend_support_set(self.get_engine(), self.support_set, data)
        check_classes(update.support_set.classes[:2])
        emit_warnings(
            *(
                f"Moved {example.file_name} from '{example.label}' to '{label}'."
                for example, label in update.moved.items()
            ),
            *(
                f"The class '{label}' has no example left, and is removed."
                for label in self.classes
                if normalize_label(label) not in update.support_set.class_indices
            ),
            *update.clipping_warnings,
            *describe_repeats(len(data.images) - len(update.added)),
        )
        return self.refit_head(update.support_set)

    def remove_classes(self, labels: Sequence[Label]) -> "Model":
        removed_indices = set(map(self.get_class_index, labels))
        if len(self.classes) - len(removed_indices) < 2:
            raise HandfulError("That would leave fewer than the two classes that a classifier needs.")
        keep_mask = [target not in removed_indices for target in self.support_set.targets.tolist()]
        return self.refit_head(self.support_set.select_examples(keep_mask))

    def refit_head(self, support_set: SupportSet) -> "Model":
        if support_set is self.support_set:
            return self
        return build_model(
            self.encoder,
            support_set,
            select_head(support_set, self.head),
            self.calibration_config,
            self._engine,
        )

    def get_class_index(self, label: Label) -> int:
        name, class_indices = normalize_label(label), self.support_set.class_indices
        if name not in class_indices:
            raise HandfulError(f"The model has no class '{name}'.{format_suggestion(name, class_indices)}")
        return class_indices[name]

    def get_state(self) -> State:
        return dict(self.named_buffers(recurse=False, remove_duplicate=False))

    def get_engine(self) -> InferenceEngine:
        self._engine = self._engine or create_engine(self.encoder)
        return self._engine

    def strip_examples(self) -> Self:
        """Return a shallow copy that holds only what `forward` needs."""
        module = copy.copy(self)
        del module.support_set, module.summary
        return module

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engine": None}  # Its packed weights suit this processor only.

    def _map_images(
        self,
        process_batch: Callable[[list[IndexedImage]], Sequence[R]],
        images: Iterable[ImageInput],
        description: str,
        max_lookahead: int | None = None,
    ) -> Generator[R, None, None]:
        indexed = list(enumerate(images)) if isinstance(images, Sized) else enumerate(images)
        return map_batches(self.get_engine(), process_batch, indexed, description, max_lookahead)

    def _process_readable(
        self, batch: Sequence[IndexedImage], process: Callable[[Tensor, list[str]], Sequence[R]]
    ) -> list[R | UnreadableImageError]:
        """Call `process` on the readable images' bytes [N, S, S, 3] and names. The others get errors."""
        size, scale = self.encoder.spec.size, self.support_set.intensity_scale
        decoded = [try_decode_image(image, size, index, scale) for index, image in batch]
        pairs = zip(batch, decoded, strict=True)
        names = [
            get_image_name(image, index) for (index, image), item in pairs if isinstance(item, np.ndarray)
        ]
        readable = [item for item in decoded if isinstance(item, np.ndarray)]
        results = iter(process(torch.from_numpy(np.stack(readable)), names) if readable else ())
        return [item if isinstance(item, UnreadableImageError) else next(results) for item in decoded]


@use_ieee_float32()
def build_model(
    encoder: Encoder,
    support_set: SupportSet,
    selection: HeadSelection,
    calibration_config: CalibrationConfig | None = None,
    engine: InferenceEngine | None = None,
) -> Model:
    """Fit the selected head on all examples, then calibrate and summarise it from the out-of-fold scores.

    Examples that the encoder was trained on say nothing of new images, so no metric uses them.
    """
    head, intermediate_weight, scores = selection
    config = calibration_config or CalibrationConfig()
    state = fit_head(support_set, head, intermediate_weight)
    trained_fingerprints = set(encoder.spec.trained_fingerprints)
    is_trained = torch.tensor(
        [example.fingerprint in trained_fingerprints for example in support_set.examples]
    )
    is_seen = torch.isin(support_set.groups, support_set.groups[is_trained])
    unseen_scores, seen_scores = (scores and scores.select_rows(mask) for mask in (~is_seen, is_seen))
    prior = build_temperature_prior(state["class_means"], config.prior_temperature)
    state |= calibrate_scores(support_set, state["class_means"], unseen_scores, seen_scores, prior, config)
    summary = build_summary(support_set, unseen_scores, prior, int(is_seen.sum()))
    return Model(encoder, head, state, support_set, summary, intermediate_weight, config, engine)

"""The one fit behind every interface: check the input, tune the encoder if asked, fit the head, validate."""

import copy
from dataclasses import replace
from itertools import compress
from os import PathLike

import numpy as np
from torch import Tensor

from handful import defaults
from handful.classifier.calibration import (
    ROBUST_THRESHOLD_DEVIATIONS,
    CalibrationConfig,
    transfer_temperature,
)
from handful.classifier.model import Model, build_model
from handful.classifier.model_selection import assign_folds, select_head
from handful.classifier.scoring import compute_scores, fit_head
from handful.classifier.support_set import (
    DecodedExample,
    SupportSet,
    create_empty_support_set,
    decode_examples,
    describe_repeats,
    drop_repeats,
    encode_examples,
)
from handful.classifier.validation import build_test_set, validate_model
from handful.data.decoding import ImageInput, learn_intensity_scale
from handful.data.labels import LabelledImages, check_classes, normalize_label, sort_classes
from handful.data.sources import drop_unreadable
from handful.datasets.dataset import UNLABELLED, Dataset
from handful.encoders.encoder import Encoder
from handful.encoders.files import EncoderSource, load_encoder
from handful.errors import HandfulError, emit_warnings, suggest_skipping
from handful.heads.base import Head
from handful.heads.registry import make_head
from handful.inference.engine import create_engine
from handful.training.tuning_config import AdversarialTrainingConfig, TuningConfig, count_sampled_images

_IMAGES_PER_DRAW = 2  # A short tuning run draws few images, so this multiple of them bounds its memory.
_CALIBRATION_FOLD = 2  # Folds fill in order, so a class of one or two objects has none in this one.
_MAX_REGRESSED_EXAMPLES = 512


@suggest_skipping()
def fit_model(
    data: LabelledImages,
    encoder: EncoderSource = defaults.ENCODER,
    head: str | Head = defaults.HEAD,
    *,
    weights: str | PathLike[str] | None = None,
    size: int | None = None,
    tuning: TuningConfig | None = None,
    unlabelled: list[ImageInput] | None = None,
    validation: LabelledImages | None = None,
    skip_unreadable: bool = False,
) -> Model:
    """Every image is decoded before any is encoded, so that bad input fails at once."""
    head = make_inductive_head(head)
    if isinstance(tuning, AdversarialTrainingConfig):
        size = size or (tuning.default_encoder_size if encoder == defaults.ENCODER else None)
    elif unlabelled is not None:
        raise HandfulError("`unlabelled` goes with `robust=True`.")
    if skip_unreadable:
        data, validation = drop_unreadable(data), validation and drop_unreadable(validation)
        unlabelled = unlabelled and drop_unreadable(LabelledImages(unlabelled)).images
    check_classes(data.labels)
    encoder = load_encoder(encoder, weights, size)
    head, size = head.resolve(bool(encoder.spec.gaussian_dim)), encoder.spec.size

    scale = learn_intensity_scale(data.images)
    labelled, extra = drop_repeats(decode_examples(data, size, scale)), []
    if tuning and unlabelled:
        images = unlabelled[:: len(unlabelled) // _count_usable_images(tuning, len(labelled), size) + 1]
        extra = decode_examples(LabelledImages(images, [UNLABELLED] * len(images)), size, scale)
    seen = {*encoder.spec.trained_fingerprints, *(item.example.fingerprint for item in labelled + extra)}
    test_set = validation and build_test_set(
        decode_examples(validation, size, scale), sort_classes(data.labels), seen
    )
    emit_warnings(*describe_repeats(len(data.images) - len(labelled)))

    engine = create_engine(encoder)
    support_set = encode_examples(engine, labelled, create_empty_support_set(encoder, scale))
    model = build_model(encoder, support_set, select_head(support_set, head), engine=engine)
    if tuning:
        model = _fit_tuned_model(model, labelled, extra, tuning)
    if test_set:
        metrics = validate_model(model, test_set, model.encoder.spec.training_epsilon or defaults.EPSILON)
        model.summary = replace(model.summary, validation=metrics)
    return model


def make_inductive_head(source: str | Head) -> Head:
    """Return a copy, so that later changes to the caller's instance do not reach a model."""
    head = make_head(source)
    if head.transductive:
        raise HandfulError(
            f"The head '{head.name}' is transductive: a label would depend on the other images. "
            "Only `evaluate` takes it, without a whole classifier."
        )
    return copy.deepcopy(head)


def _fit_tuned_model(
    untuned: Model, labelled: list[DecodedExample], unlabelled: list[DecodedExample], tuning: TuningConfig
) -> Model:
    """Tune the encoder on all but a fifth of the objects, which calibrate the result."""
    is_reserved = assign_folds(untuned.support_set) == _CALIBRATION_FOLD
    reserved = {item.example.fingerprint for item in compress(labelled, is_reserved.tolist())}
    training_items, unlabelled = (_exclude_and_sort(items, reserved) for items in (labelled, unlabelled))
    encoder = _tune_encoder(untuned.encoder, training_items, unlabelled, tuning)
    engine = create_engine(encoder)
    support_set = encode_examples(
        engine, labelled, create_empty_support_set(encoder, untuned.support_set.intensity_scale)
    )
    selection = select_head(support_set, untuned.head)

    temperature = transfer_temperature(
        float(untuned.temperature),
        _score_reserved(untuned.support_set, untuned.head, untuned.intermediate_weight, is_reserved),
        _score_reserved(support_set, selection.head, selection.intermediate_weight, is_reserved),
    )
    config = CalibrationConfig(temperature)
    if isinstance(tuning, AdversarialTrainingConfig) and tuning.epsilon:
        config = CalibrationConfig(temperature, ROBUST_THRESHOLD_DEVIATIONS)
    return build_model(encoder, support_set, selection, config, engine)


def _tune_encoder(
    encoder: Encoder, labelled: list[DecodedExample], unlabelled: list[DecodedExample], tuning: TuningConfig
) -> Encoder:
    """Return a tuned copy, which records the images that it was tuned on."""
    from handful.training.finetuning import tune_encoder  # Other fits need no training loop.

    size, decoded = encoder.spec.size, unlabelled + labelled
    classes, labels = np.unique(
        [normalize_label(item.example.label) for item in labelled], return_inverse=True
    )
    labels = np.concatenate([np.full(len(unlabelled), UNLABELLED), labels])
    records = np.zeros(len(decoded), [("pixels", "u1", (size, size, 3))])
    dataset = Dataset("examples", "all", classes.tolist(), labels, records, np.arange(len(decoded)))
    max_class_size = _count_usable_images(tuning, len(labelled), size) / len(classes)
    dataset = dataset.select_rows((labels == UNLABELLED) | (dataset.compute_ranks() < max_class_size))
    for row in dataset.rows:
        records["pixels"][row] = decoded[row].load_pixels()

    tuned = tune_encoder(encoder, dataset, tuning)
    fingerprints = {
        *encoder.spec.trained_fingerprints,
        *(decoded[row].example.fingerprint for row in dataset.rows),
    }
    epsilon = tuning.epsilon if isinstance(tuning, AdversarialTrainingConfig) else 0.0
    # Intermediate layers would give an attacker a path around the adversarial training.
    spec = replace(
        tuned.spec,
        trained_fingerprints=sorted(fingerprints),
        training_epsilon=epsilon,
        use_intermediates=not epsilon,
    )
    return Encoder(spec, tuned.network).eval()


def _score_reserved(
    support_set: SupportSet, head: Head, intermediate_weight: float, is_reserved: Tensor
) -> Tensor:
    """Return the class scores of the reserved examples, under a head that is fitted on the others."""
    indices = support_set.content_order[is_reserved[support_set.content_order]]
    indices = indices[:: len(indices) // _MAX_REGRESSED_EXAMPLES + 1]
    state = fit_head(support_set, head, intermediate_weight, is_reserved)
    return compute_scores(head, state, support_set.clean_features[indices]).class_scores


def _exclude_and_sort(decoded: list[DecodedExample], fingerprints: set[str]) -> list[DecodedExample]:
    remaining = (item for item in decoded if item.example.fingerprint not in fingerprints)
    return sorted(remaining, key=lambda item: item.example.identity)


def _count_usable_images(tuning: TuningConfig, example_count: int, size: int) -> int:
    return _IMAGES_PER_DRAW * count_sampled_images(tuning, example_count, size)

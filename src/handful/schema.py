"""The keys of model, encoder and checkpoint files. They are released, so only the attributes may be renamed.

A key that an older file lacks takes its default here, or the value that a `parse_` function derives.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from handful import defaults

T = TypeVar("T")

# What FLAT's warp decoder reads: the embedding; its own copy of the last stage; or the only last stage, in
# which case the embedding is the stage before it.
Branch = Literal["shared", "copy", "earlier"]
Label = str | int | float | bool

# Tensor keys, by the name in the code. A head's own tensors are `decision.head_*`.
SUPPORT_SET_KEYS = {
    "features": "examples.features",
    "example_indices": "examples.owners",
    "view_weights": "examples.weights",
    "signatures": "examples.signatures",
}
MODEL_STATE_KEYS = {
    "feature_scales": "decision.scales",
    "class_means": "decision.class_means",
    "score_offset": "decision.level",
    "score_scale": "decision.gap",
    "temperature": "calibration.temperature",
    "score_weights": "calibration.score_weights",
    "thresholds": "calibration.thresholds",
}
# The submodules of the built-in backbones, within `encoder.*` and `learner.*`.
SUBMODULE_KEYS = {
    "stem": "front",
    "middle_stages": "middle",
    "last_stage": "last",
    "channel_gate": "channels",
    "spatial_gate": "positions",
    "residual": "body",
    "shortcut": "skip",
    "output": "after",
}


def _declare_key(key: str, **constraints: Any) -> Any:
    return Field(validation_alias=key, serialization_alias=key, **constraints)


get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class _Record:
    __pydantic_config__ = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class EncoderSpec(_Record):
    """Everything but the weights that is needed to rebuild an encoder."""

    name: Annotated[str, _declare_key("name")]
    size: Annotated[int, _declare_key("size", strict=True, ge=1, le=defaults.MAX_IMAGE_SIZE)]
    mean: Annotated[list[FiniteFloat], _declare_key("mean", min_length=1, max_length=3)]
    std: Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], _declare_key("std", min_length=1, max_length=3)]
    attention: Annotated[bool, _declare_key("attention")] = False
    # The dimension of the mean where the network has learnt a variance, else 0.
    gaussian_dim: Annotated[NonNegativeInt, _declare_key("gaussian_width")] = 0
    branch: Annotated[Branch, _declare_key("branch")] = "shared"
    # Whether the network is a user's, which is rebuilt from the registry and runs exactly as written.
    is_custom: Annotated[bool, _declare_key("is_custom")] = False
    # The parameters of such a network that training leaves as they are.
    frozen_parameters: Annotated[list[str], _declare_key("frozen_parameters")] = field(default_factory=list)

    # Settings for inference.
    flip_tta: Annotated[bool, _declare_key("mirrored")] = False
    concat_features: Annotated[bool, _declare_key("joined")] = False
    use_intermediates: Annotated[bool, _declare_key("use_intermediates")] = True
    allow_int8: Annotated[bool, _declare_key("allow_int8")] = False

    # Provenance. It keeps training data out of every metric, and selects no behaviour of the network.
    trained_classes: Annotated[list[str], _declare_key("trained_classes")] = field(default_factory=list)
    trained_fingerprints: Annotated[list[str], _declare_key("tuned_on")] = field(default_factory=list)
    training_epsilon: Annotated[float, _declare_key("robust_to", ge=0, le=1)] = 0.0

    def without_test_time_options(self) -> "EncoderSpec":
        return replace(self, flip_tta=False, concat_features=False)


@dataclass
class TrainingProgress(_Record):
    """The state of a training run.

    Attributes:
        request: The recipe, budget, seed and data digest. Only an equal request resumes the run.
        steps: The length of the run.
        is_compiled: Whether it uses `torch.compile`.
        step: The number of finished steps.
        seconds: The time spent.
        best: The validation metrics of the weights in the encoder file, with their `step`.
        pgd_loss_ratio: The loss under PGD over that under FGSM, at the last check.
    """

    request: Annotated[dict[str, Any], _declare_key("request")]
    steps: Annotated[NonNegativeInt, _declare_key("steps")]
    is_compiled: Annotated[bool, _declare_key("compiled")]
    step: Annotated[NonNegativeInt, _declare_key("step")] = 0
    seconds: Annotated[float, _declare_key("seconds")] = 0.0
    best: Annotated[dict[str, int | float] | None, _declare_key("best")] = None
    pgd_loss_ratio: Annotated[float, _declare_key("pgd_lead")] = 1.0


@dataclass(frozen=True)
class ValidationMetrics(_Record):
    """Counts of the validation images of `fit`."""

    image_count: Annotated[int, _declare_key("images")]
    correct_count: Annotated[int, _declare_key("right")]
    attack_count: Annotated[int, _declare_key("attacked")]  # A sample of the images.
    robust_correct_count: Annotated[int, _declare_key("withstood")]
    epsilon: Annotated[float, _declare_key("epsilon")]
    # Excluded images: repeats of training images, those of other classes, and repeats of each other.
    seen_count: Annotated[int, _declare_key("seen")]
    ood_count: Annotated[int, _declare_key("strangers")]
    repeat_count: Annotated[int, _declare_key("repeat_count")] = 0
    class_warnings: Annotated[list[str], _declare_key("class_notes")] = field(default_factory=list)


@dataclass(frozen=True)
class SummaryRecord(_Record):
    """The stored form of `classifier.summary.Summary`."""

    counts: Annotated[dict[str, int], _declare_key("counts")]
    accuracy: Annotated[float | None, _declare_key("accuracy")]
    accuracy_interval: Annotated[tuple[float, float] | None, _declare_key("interval")]
    confusions: Annotated[list[tuple[str, str, int]], _declare_key("confused")]
    # The example index, the suggested class name and its probability.
    label_issues: Annotated[list[tuple[int, str, float]], _declare_key("suspects")]
    tuned_example_count: Annotated[int, _declare_key("tuned_on")]
    validation: Annotated[ValidationMetrics | None, _declare_key("validation")] = None
    object_counts: Annotated[dict[str, int] | None, _declare_key("object_counts")] = None
    unestimated_classes: Annotated[list[str] | None, _declare_key("unestimated_classes")] = None


@dataclass(frozen=True)
class ClassifierHeader(_Record):
    """The header of a model file."""

    kind: Annotated[Literal["classifier"], _declare_key("kind")]
    encoder: Annotated[dict[str, Any], _declare_key("encoder")]  # An EncoderSpec.
    classes: Annotated[list[Label], _declare_key("classes")]
    # The file name, the label, the fingerprint and, from version 2, the group's hash.
    examples: Annotated[
        list[tuple[str, Label, str, str | None] | tuple[str, Label, str]], _declare_key("examples")
    ]
    layer_dims: Annotated[list[int], _declare_key("layer_widths", min_length=1)]
    head: Annotated[dict[str, Any], _declare_key("head")]  # Its `name` and its settings.
    intermediate_weight: Annotated[float, _declare_key("earlier_weight")]
    summary: Annotated[SummaryRecord, _declare_key("summary")]
    # The fields of `calibration.CalibrationConfig`.
    prior_temperature: Annotated[float | None, _declare_key("prior_temperature", gt=0)] = None
    threshold_deviations: Annotated[float | None, _declare_key("threshold_deviations")] = None
    # Version 1 scales each image on its own.
    intensity_scale: Annotated[
        tuple[FiniteFloat, FiniteFloat, bool] | None, _declare_key("intensity_scale")
    ] = (0, 0, False)


def parse_record(record_type: type[T], stored: Any) -> T:
    """Return the record, or raise a ValueError that names the first invalid key."""
    try:
        return get_adapter(record_type).validate_python(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def dump_record(record: _Record) -> dict[str, Any]:
    return get_adapter(type(record)).dump_python(record, by_alias=True, warnings=False)


def parse_encoder_spec(stored: dict[str, Any]) -> EncoderSpec:
    """Version 1 derived two settings from the provenance."""
    derived = {
        "use_intermediates": not stored.get("robust_to"),
        "allow_int8": stored.get("name") == "vit_small_patch14_dinov2.lvd142m"
        and not stored.get("trained_classes"),
    }
    return parse_record(EncoderSpec, derived | stored)

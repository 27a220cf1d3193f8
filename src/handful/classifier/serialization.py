"""The model file. `handful.schema` declares its keys."""

import inspect
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from handful._utils.file_kinds import MODEL
from handful._utils.filesystem import open_atomic_writer
from handful._utils.tensor_file import FORMAT_VERSION, TensorFile, open_tensor_file, serialize_tensor_file
from handful.classifier.calibration import ROBUST_THRESHOLD_DEVIATIONS, CalibrationConfig
from handful.classifier.model import Model
from handful.classifier.scoring import HEAD_PREFIX, compute_scores
from handful.classifier.signatures import SIGNATURE_SHAPE
from handful.classifier.summary import Summary, build_label_issue
from handful.classifier.support_set import Example, SupportSet
from handful.data.intensity import PER_FILE_SCALE, IntensityScale
from handful.data.locations import record_locations
from handful.encoders.files import deserialize_encoder, serialize_encoder
from handful.errors import HandfulError
from handful.heads.registry import HEADS, make_head
from handful.schema import (
    MODEL_STATE_KEYS,
    SUPPORT_SET_KEYS,
    ClassifierHeader,
    SummaryRecord,
    dump_record,
    parse_record,
)


def save_model(model: Model, path: Path) -> None:
    with open_atomic_writer(path, MODEL) as temporary_path:
        temporary_path.write_bytes(serialize_model(model))
    record_locations(
        {example.fingerprint: example.location for example in model.support_set.examples if example.location}
    )


def load_model(path: Path) -> Model:
    with open_tensor_file(path) as file:
        if file.header["kind"] != "classifier":
            raise HandfulError(
                f"{path} is not a classifier. To make one from an encoder, fit with it as `encoder`."
            )
        return deserialize_model(file)


def serialize_model(model: Model) -> bytes:
    support_set = model.support_set
    stored_spec, groups = serialize_encoder(model.encoder)
    header = ClassifierHeader(
        kind="classifier",
        encoder=stored_spec,
        classes=model.classes,
        examples=[
            (example.file_name, example.label, example.fingerprint, example.group_id)
            for example in support_set.examples
        ],
        layer_dims=support_set.layer_dims,
        head=_serialize_head(model),
        intermediate_weight=model.intermediate_weight,
        summary=_serialize_summary(model.summary),
        prior_temperature=model.calibration_config.prior_temperature,
        threshold_deviations=model.calibration_config.threshold_deviations,
        intensity_scale=support_set.intensity_scale,
    )
    tensors = {key: getattr(support_set, name) for name, key in SUPPORT_SET_KEYS.items()}
    tensors |= {
        MODEL_STATE_KEYS.get(name, f"decision.{name}"): tensor for name, tensor in model.get_state().items()
    }
    for key, tensor in tensors.items():
        group, _, name = key.partition(".")
        groups.setdefault(group, {})[name] = tensor
    return serialize_tensor_file(dump_record(header), groups, FORMAT_VERSION)


def deserialize_model(file: TensorFile) -> Model:
    header, tensors = parse_record(ClassifierHeader, file.header), dict(file.tensors)
    examples = [Example(*fields) for fields in header.examples]
    if file.version == 1:
        tensors[SUPPORT_SET_KEYS["signatures"]] = torch.zeros(
            len(examples), *SIGNATURE_SHAPE, dtype=torch.int8
        )
    support_set = SupportSet(
        examples,
        layer_dims=header.layer_dims,
        intensity_scale=header.intensity_scale and IntensityScale(*header.intensity_scale),
        **{name: tensors[key] for name, key in SUPPORT_SET_KEYS.items()},
    )
    state = {name: tensors[key] for name, key in MODEL_STATE_KEYS.items()}
    state |= {
        name: tensor for name, tensor in file.get_group("decision").items() if name.startswith(HEAD_PREFIX)
    }
    encoder, settings = deserialize_encoder(file), dict(header.head)
    head = make_head(settings.pop("name"), **settings).resolve(bool(encoder.spec.gaussian_dim))
    summary = _deserialize_summary(header.summary, support_set)

    config = CalibrationConfig(header.prior_temperature)
    if header.threshold_deviations is not None:
        config = config._replace(threshold_deviations=header.threshold_deviations)
    elif encoder.spec.training_epsilon:
        config = config._replace(threshold_deviations=ROBUST_THRESHOLD_DEVIATIONS)
    if file.version == 1 and summary.tuned_example_count:  # It took its temperature from the untuned fit.
        config = config._replace(prior_temperature=float(state["temperature"]))
    model = Model(encoder, head, state, support_set, summary, header.intermediate_weight, config)
    model.format_version = file.version
    _validate_model(model)
    return model


def _validate_model(model: Model) -> None:
    """Raise ValueError for values that would give wrong answers without any error."""
    state, scale = model.get_state(), model.support_set.intensity_scale
    if not len(model.classes) == len(state["class_means"]) == len(model.thresholds):
        raise ValueError(f"{len(model.classes)} classes have {len(state['class_means'])} means")
    for name in ("temperature", "score_scale"):
        if not 0 < state[name] < math.inf:
            raise ValueError(f"{MODEL_STATE_KEYS[name]} must be finite and above 0, got {float(state[name])}")
    if scale and scale != PER_FILE_SCALE and not scale.black < scale.white:
        raise ValueError(f"intensity_scale must be a rising range, got {list(scale)}")


def _serialize_head(model: Model) -> dict[str, Any]:
    """Refuse a head that would not be the same once it is loaded."""
    head, head_class, settings = model.head, type(model.head), model.head.get_settings()
    if HEADS.get(head.name, head_class).__qualname__ != head_class.__qualname__:
        raise HandfulError(
            f"The name '{head.name}' belongs to another head. Give {head_class.__name__} its own."
        )
    if head.name not in HEADS.built_in_names and not _is_head_restorable(model):
        raise HandfulError(
            f"The head '{head.name}' cannot be saved, since its settings {settings} do not rebuild it. "
            "Keep each argument of its constructor, as a JSON value, in an attribute of the same name, and "
            "return everything that it learns from `fit`."
        )
    return {"name": head.name, **settings}


def _is_head_restorable(model: Model) -> bool:
    head, features = model.head, model.support_set.clean_features[:8]
    parameters = inspect.signature(type(head)).parameters.values()
    names = [item.name for item in parameters if item.kind not in {item.VAR_KEYWORD, item.VAR_POSITIONAL}]
    if not all(hasattr(head, name) for name in names):
        return False
    with suppress(Exception):  # A user's code may raise any type.
        restored = type(head)(**json.loads(json.dumps(head.get_settings())))
        scores = (compute_scores(candidate, model.get_state(), features) for candidate in (head, restored))
        return torch.equal(next(scores).class_scores, next(scores).class_scores)
    return False


def _serialize_summary(summary: Summary) -> SummaryRecord:
    label_issues = [
        (issue.example_index, str(issue.suggested_label), issue.probability) for issue in summary.label_issues
    ]
    fields: dict[str, Any] = vars(summary) | {"label_issues": label_issues}
    return SummaryRecord(**fields)


def _deserialize_summary(record: SummaryRecord, support_set: SupportSet) -> Summary:
    class_indices = {str(label): index for index, label in enumerate(support_set.classes)}
    fields: dict[str, Any] = vars(record) | {
        "label_issues": [
            build_label_issue(support_set, index, class_indices[name], probability)
            for index, name, probability in record.label_issues
        ]
    }
    if record.unestimated_classes is None:
        fields["unestimated_classes"] = [name for name, count in record.counts.items() if count == 1]
    return Summary(**fields)

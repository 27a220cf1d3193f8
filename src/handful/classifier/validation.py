"""A model's results on labelled images that it has never seen."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from handful._utils.parallel import map_without_gradients
from handful.classifier.grouping import apply_group_ids
from handful.classifier.model import Model
from handful.classifier.prediction import BasePrediction
from handful.classifier.support_set import DecodedExample, SupportSet, drop_repeats, encode_examples
from handful.data.labels import Label, normalize_label
from handful.errors import HandfulError, format_list
from handful.evaluation.robustness import AttackSample, count_robust_correct
from handful.schema import ValidationMetrics

ALL_SEEN_MESSAGE = (
    "All of those images are ones that the model learns from, or repeated shots of the same objects. "
    "Testing it takes others."
)
_VALIDATION_ATTACK_COUNT = 100
_ROWS_PER_CHUNK = 256


@dataclass(frozen=True)
class TestSet:
    __test__ = False  # For pytest.

    samples: list[DecodedExample]  # Of the model's classes.
    targets: list[int]
    ood_samples: list[DecodedExample]  # Of other classes.
    seen_count: int  # Excluded, because they repeat an image that the model has learnt from.
    repeat_count: int  # Excluded, because they repeat another of these images.
    class_warnings: list[str] = field(default_factory=list)

    def sample_indices(self, max_count: int) -> list[int]:
        """Return a stratified sample, which depends on the pixels alone."""
        order = sorted(range(len(self.samples)), key=lambda index: self.samples[index].example.identity)
        count = min(max_count, len(order))
        return [order[(2 * index + 1) * len(order) // (2 * count)] for index in range(count)]

    def load_attack_sample(self, index: int) -> AttackSample:
        return AttackSample(self.samples[index].load_image(), self.targets[index], self.samples[index].seed)


def build_test_set(
    decoded: list[DecodedExample], classes: Sequence[Label], seen_fingerprints: Collection[str]
) -> TestSet:
    """Return `decoded` without exact repeats."""
    class_indices, class_warnings = _match_classes([item.example.label for item in decoded], classes)
    unseen = [item for item in decoded if item.example.fingerprint not in seen_fingerprints]
    distinct = drop_repeats(unseen)
    samples = [item for item in distinct if normalize_label(item.example.label) in class_indices]
    ood_samples = [item for item in distinct if normalize_label(item.example.label) not in class_indices]
    if not unseen:
        raise HandfulError(ALL_SEEN_MESSAGE)
    if not samples:
        raise HandfulError(
            f"None of those images is new and of one of the model's classes ({format_list(classes, 5)})."
        )
    targets = [class_indices[normalize_label(item.example.label)] for item in samples]
    return TestSet(
        samples, targets, ood_samples, len(decoded) - len(unseen), len(unseen) - len(distinct), class_warnings
    )


def validate_model(model: Model, test_set: TestSet, epsilon: float) -> ValidationMetrics:
    test_set, predictions = classify_new_objects(model, test_set)
    pairs = zip(predictions, test_set.targets, strict=True)
    is_correct = [prediction.label == model.classes[target] for prediction, target in pairs]
    indices = test_set.sample_indices(_VALIDATION_ATTACK_COUNT)
    correct_indices = [index for index in indices if is_correct[index]]
    (robust_correct_count,) = count_robust_correct(
        model.strip_examples(), test_set.load_attack_sample, correct_indices, [epsilon]
    )
    return ValidationMetrics(
        image_count=len(is_correct),
        correct_count=sum(is_correct),
        attack_count=len(indices),
        robust_correct_count=robust_correct_count,
        epsilon=epsilon,
        seen_count=test_set.seen_count,
        ood_count=len(test_set.ood_samples),
        repeat_count=test_set.repeat_count,
        class_warnings=test_set.class_warnings,
    )


def classify_new_objects(model: Model, test_set: TestSet) -> tuple[TestSet, list[BasePrediction]]:
    """Return one image of each object that is not among the model's examples, and its predictions."""
    queries = encode_examples(model.get_engine(), test_set.samples, model.support_set, with_views=False)
    pairs = zip(queries.examples, test_set.targets, strict=True)
    queries = replace(
        queries, examples=[replace(example, label=model.classes[target]) for example, target in pairs]
    )
    is_seen, new_indices = find_new_objects(model.support_set, queries)
    samples, seen_count = [test_set.samples[index] for index in new_indices], int(is_seen.sum())

    def classify_chunk(start: int) -> list[BasePrediction]:
        chunk, features = (
            samples[start : start + _ROWS_PER_CHUNK],
            queries.features[new_indices[start : start + _ROWS_PER_CHUNK]],
        )
        names = [item.example.name for item in chunk]
        # Without the probabilities, which would take a number for each image and class.
        return [
            BasePrediction(prediction.path, prediction.label, prediction.confidence, prediction.unknown)
            for prediction in model.predict_features(features, names, lambda index: chunk[index].load_image())
        ]

    new_objects = replace(
        test_set,
        samples=samples,
        targets=[test_set.targets[index] for index in new_indices],
        seen_count=test_set.seen_count + seen_count,
        repeat_count=test_set.repeat_count + len(test_set.samples) - len(samples) - seen_count,
    )
    return new_objects, list(
        chain(*map_without_gradients(classify_chunk, range(0, len(samples), _ROWS_PER_CHUNK)))
    )


def find_new_objects(support_set: SupportSet, queries: SupportSet) -> tuple[Tensor, list[int]]:
    """Return which `queries` repeat an example, and the index of one query for each other object."""
    detected_groups = support_set.concatenate(queries).detected_groups
    support_groups, query_groups = detected_groups.tensor_split([len(support_set.examples)])
    named_objects = {
        (example.group_id, normalize_label(example.label))
        for example in support_set.examples
        if example.group_id
    }
    # Between two images with group names, only the names decide.
    is_seen = torch.where(
        queries.is_unnamed,
        torch.isin(query_groups, support_groups),
        torch.isin(query_groups, support_groups[support_set.is_unnamed]),
    ) | torch.tensor(
        [(query.group_id, normalize_label(query.label)) in named_objects for query in queries.examples]
    )
    groups = apply_group_ids(query_groups, [query.group_id for query in queries.examples]).tolist()
    targets, order = queries.targets.tolist(), queries.content_order
    index_by_object = {(groups[index], targets[index]): index for index in order[~is_seen[order]].tolist()}
    return is_seen, sorted(index_by_object.values())


def _match_classes(labels: Sequence[Label], classes: Sequence[Label]) -> tuple[dict[str, int], list[str]]:
    """Return the class index of each normalised label that is in `classes`, and warnings on the others.

    A name that differs only in case matches, unless two of `labels` or two of `classes` differ in that way.
    """
    class_indices = {normalize_label(label): index for index, label in enumerate(classes)}
    names = sorted(set(map(normalize_label, labels)))
    name_counts, class_counts = (Counter(map(str.casefold, keys)) for keys in (names, class_indices))
    folded_indices = {key.casefold(): index for key, index in class_indices.items()}
    warning_messages, missing_names = [], []
    for name in [name for name in names if name not in class_indices]:
        if name_counts[name.casefold()] == class_counts[name.casefold()] == 1:
            class_indices[name] = folded_indices[name.casefold()]
            warning_messages.append(
                f"The class '{name}' is scored as the model's '{classes[class_indices[name]]}'."
            )
        else:
            missing_names.append(f"'{name}'")
    if missing_names:
        warning_messages.append(f"The model has no class {format_list(missing_names)}.")
    return class_indices, warning_messages

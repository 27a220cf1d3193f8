"""The encoded examples that a classifier keeps, and how labelled images become them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import PurePath
from typing import NamedTuple, Self

import torch
from torch import Tensor

from handful.classifier.features import (
    VIEW_WEIGHTS,
    compute_features_and_signatures,
    create_views,
    split_signatures,
)
from handful.classifier.grouping import apply_group_ids, detect_groups
from handful.data.decoding import (
    ImageInput,
    ImageLocation,
    Pixels,
    compute_fingerprint,
    decode_image,
    decode_images,
    get_image_location,
    get_image_name,
    learn_intensity_scale,
)
from handful.data.intensity import PER_FILE_SCALE, IntensityScale, describe_clipping
from handful.data.labels import Label, LabelledImages, check_class_limit, normalize_label, sort_classes
from handful.data.transforms import convert_to_float
from handful.encoders.encoder import Encoder
from handful.inference.engine import InferenceEngine, check_finite, map_batches

_MAX_EXAMPLES_WITH_VIEWS = 10  # For each class. Beyond it, extra views cost more time than they gain.
_MAX_CACHED_PIXEL_BYTES = 128 * 2**20  # Further images are decoded again when they are encoded.


@dataclass(frozen=True)
class Example:
    name: str
    label: Label
    fingerprint: str  # The hash of the decoded pixels.
    group_id: str | None = None  # The hash of the group name that the user gave.
    location: ImageLocation | None = field(default=None, compare=False)  # A model file keeps none.

    @property
    def identity(self) -> tuple[str, str]:
        return normalize_label(self.label), self.fingerprint

    @property
    def file_name(self) -> str:
        """The name without its directories, which a model file or a report must not disclose."""
        return PurePath(self.name).name


@dataclass(frozen=True)
class DecodedExample:
    """An example whose image is known to be readable."""

    example: Example
    source: ImageInput
    size: int
    intensity_scale: IntensityScale | None
    cached_pixels: Pixels | None

    def load_pixels(self) -> Pixels:
        if self.cached_pixels is None:
            return decode_image(self.source, self.size, scale=self.intensity_scale)
        return self.cached_pixels

    def load_image(self) -> Tensor:
        """Return floats [1, 3, size, size]."""
        return convert_to_float(torch.from_numpy(self.load_pixels())[None])

    @property
    def seed(self) -> int:
        return int(self.example.fingerprint[:15], 16)


@dataclass(frozen=True)
class SupportSet:
    """N examples with R rows of features: one for each view, adjacent, the unchanged image first."""

    examples: list[Example]
    features: Tensor  # [R, D]: the layers, then the mean and log-variance of an encoder that has them.
    example_indices: Tensor  # [R]
    view_weights: Tensor  # [R], which sum to 1 for each example.
    signatures: Tensor  # [N, C, H, W] in int8, all zero for an example that has none.
    layer_dims: list[int]  # The encoder's own embedding first.
    intensity_scale: IntensityScale | None = None  # None until there is a deep image.

    @cached_property
    def classes(self) -> list[Label]:
        return sort_classes(example.label for example in self.examples)

    @cached_property
    def class_indices(self) -> dict[str, int]:
        """Each class's index, by `normalize_label`."""
        return {normalize_label(label): index for index, label in enumerate(self.classes)}

    @cached_property
    def targets(self) -> Tensor:
        return torch.tensor([self.class_indices[normalize_label(example.label)] for example in self.examples])

    @cached_property
    def counts(self) -> Tensor:
        return self.targets.bincount()

    @cached_property
    def clean_features(self) -> Tensor:
        """The features [N, D] of each example's unchanged image."""
        return self.features[torch.searchsorted(self.example_indices, torch.arange(len(self.examples)))]

    @cached_property
    def content_order(self) -> Tensor:
        """The indices sorted by class and fingerprint, so that the input order has no effect."""
        return torch.tensor(
            sorted(range(len(self.examples)), key=lambda index: self.examples[index].identity)
        )

    @cached_property
    def is_unnamed(self) -> Tensor:
        """Whether the user gave no group for each example."""
        return torch.tensor([example.group_id is None for example in self.examples])

    @cached_property
    def detected_groups(self) -> Tensor:
        """An identifier [N] that the repeated shots of one object share, by their signatures."""
        order, embeddings = self.content_order, self.clean_features[:, : self.layer_dims[0]]
        return detect_groups(self.signatures[order], embeddings[order], self.targets[order])[order.argsort()]

    @cached_property
    def groups(self) -> Tensor:
        """Each example's group index. Only a group that the user named can span classes."""
        order = self.content_order
        group_ids = [self.examples[index].group_id for index in order.tolist()]
        detected_groups = order if all(group_ids) else self.detected_groups[order]
        return apply_group_ids(detected_groups, group_ids)[order.argsort()]

    @cached_property
    def objects(self) -> Tensor:
        """Each example's object index. An object is the examples of one group and one class."""
        return (self.groups * len(self.classes) + self.targets).unique(return_inverse=True)[1]

    @cached_property
    def object_weights(self) -> Tensor:
        """Weights [N] that sum to 1 for each object."""
        return 1 / self.objects.bincount()[self.objects]

    @cached_property
    def object_counts(self) -> Tensor:
        return self.targets.bincount(self.object_weights).round().long()

    @cached_property
    def is_estimable(self) -> Tensor:
        """Whether each class has enough objects to be cross-validated.

        Two detected groups may be the two parts of one video, so a class with such repeats needs three.
        """
        repeat_counts = self.targets.bincount((self.is_unnamed & (self.object_weights < 1)).float())
        return self.object_counts >= 2 + (repeat_counts > 0)

    @cached_property
    def conflicts(self) -> list[list[int]]:
        """The indices of each set of examples that are one image under several labels."""
        indices_by_fingerprint = defaultdict(list)
        for index, example in enumerate(self.examples):
            indices_by_fingerprint[example.fingerprint].append(index)
        return [indices for indices in indices_by_fingerprint.values() if len(indices) > 1]

    def select_examples(self, keep_mask: Sequence[bool]) -> Self:
        mask = torch.tensor(keep_mask, dtype=torch.bool)
        row_mask = mask[self.example_indices]
        return replace(
            self,
            examples=list(compress(self.examples, keep_mask)),
            features=self.features[row_mask],
            example_indices=(mask.cumsum(0) - 1)[self.example_indices[row_mask]],
            view_weights=self.view_weights[row_mask],
            signatures=self.signatures[mask],
        )

    def concatenate(self, other: Self) -> Self:
        return replace(
            self,
            examples=self.examples + other.examples,
            features=torch.cat([self.features, other.features]),
            example_indices=torch.cat([self.example_indices, other.example_indices + len(self.examples)]),
            view_weights=torch.cat([self.view_weights, other.view_weights]),
            signatures=torch.cat([self.signatures, other.signatures]),
        )

    def replace_examples(
        self, examples: list[Example], view_features: Sequence[Tensor], signatures: Tensor
    ) -> Self:
        """Return a set of other examples, from each one's features [views, D]."""
        view_counts = [len(rows) for rows in view_features]
        weights = [
            weight / sum(VIEW_WEIGHTS[:count]) for count in view_counts for weight in VIEW_WEIGHTS[:count]
        ]
        return replace(
            self,
            examples=examples,
            features=torch.cat(list(view_features)),
            example_indices=torch.repeat_interleave(torch.tensor(view_counts)),
            view_weights=torch.tensor(weights),
            signatures=signatures,
        )


class SupportUpdate(NamedTuple):
    support_set: SupportSet
    added: list[DecodedExample]  # Without repeats of an image in its class.
    moved: dict[Example, Label]  # The old examples that have a new class.
    clipping_warnings: list[str]


def create_empty_support_set(encoder: Encoder, intensity_scale: IntensityScale | None = None) -> SupportSet:
    features, indices, signatures = (
        torch.empty(0, dtype=dtype) for dtype in (torch.float32, torch.int64, torch.int8)
    )
    return SupportSet(
        [], features, indices, features, signatures, encoder.compute_layer_dims(), intensity_scale
    )


def extend_support_set(
    engine: InferenceEngine, support_set: SupportSet, data: LabelledImages
) -> SupportUpdate:
    """Add examples of old classes or new ones. A known image moves to the class that it is given."""
    check_class_limit(data.labels, support_set.classes)
    required_scale = (
        None if support_set.intensity_scale == PER_FILE_SCALE else learn_intensity_scale(data.images)
    )
    scale = support_set.intensity_scale or required_scale
    decoded = decode_examples(data, engine.encoder.spec.size, scale)

    identities = {item.example.identity for item in decoded}
    new_labels = {item.example.fingerprint: item.example.label for item in decoded}
    moved = {
        example: new_labels[example.fingerprint]
        for example in support_set.examples
        if example.fingerprint in new_labels and example.identity not in identities
    }
    inherited_group_ids = {example.fingerprint: example.group_id for example in moved}
    added = []
    for item in drop_repeats(decoded, support_set.examples):
        group_id = item.example.group_id or inherited_group_ids.get(item.example.fingerprint)
        added.append(replace(item, example=replace(item.example, group_id=group_id)))
    if added:
        support_set = replace(support_set, intensity_scale=scale)
        support_set = support_set.concatenate(encode_examples(engine, added, support_set))
    if moved:
        support_set = support_set.select_examples([example not in moved for example in support_set.examples])
    return SupportUpdate(support_set, added, moved, describe_clipping(scale, required_scale))


def decode_examples(
    data: LabelledImages, size: int, scale: IntensityScale | None = None
) -> list[DecodedExample]:
    """Decode every image, or raise an error that names all the unreadable ones."""
    group_ids = list(map(compute_group_id, data.groups)) or [None] * len(data.images)
    decoded = []
    for index, pixels in decode_images(data.images, size, scale):
        image, label = data.images[index], data.labels[index]
        name, location = get_image_name(image, index), get_image_location(image)
        example = Example(name, label, compute_fingerprint(pixels), group_ids[index], location)
        cached_pixels = pixels if index * pixels.nbytes < _MAX_CACHED_PIXEL_BYTES else None
        decoded.append(DecodedExample(example, image, size, scale, cached_pixels))
    return decoded


def drop_repeats(decoded: Sequence[DecodedExample], existing: Sequence[Example] = ()) -> list[DecodedExample]:
    """A copy within a class would count twice, and be validated against itself."""
    existing_identities = {example.identity for example in existing}
    first_by_identity: dict[tuple[str, str], DecodedExample] = {}
    for item in decoded:
        first_by_identity.setdefault(item.example.identity, item)
    return [item for identity, item in first_by_identity.items() if identity not in existing_identities]


def encode_examples(
    engine: InferenceEngine, decoded: list[DecodedExample], existing: SupportSet, with_views: bool = True
) -> SupportSet:
    """Return a set of only `decoded`, which can be concatenated to `existing`."""
    examples = [item.example for item in decoded]
    view_counts = count_views(examples, existing.examples) if with_views else [1] * len(examples)

    def load_views(index: int) -> Tensor:
        image = decoded[index].load_image()
        return image if view_counts[index] == 1 else create_views(image, decoded[index].seed)

    def encode_batch(indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        images, counts = torch.cat(list(map(load_views, indices))), [view_counts[index] for index in indices]
        features, signatures = split_signatures(engine.run(compute_features_and_signatures, images))
        clean_signatures = (views[0].clone() for views in signatures.split(counts))
        return list(zip(features.split(counts), clean_signatures, strict=True))

    features, signatures = zip(
        *map_batches(engine, encode_batch, range(len(decoded)), "Encoding"), strict=True
    )
    support_set = existing.replace_examples(examples, features, torch.stack(signatures))
    check_finite(engine, support_set.features)
    return support_set


def count_views(examples: Sequence[Example], existing: Sequence[Example] = ()) -> list[int]:
    """Return each example's number of views. Fingerprints decide, so the input order has no effect."""
    class_sizes = Counter(normalize_label(example.label) for example in existing)
    view_counts = [1] * len(examples)
    for index in sorted(range(len(examples)), key=lambda index: examples[index].fingerprint):
        class_sizes[label := normalize_label(examples[index].label)] += 1
        if class_sizes[label] <= _MAX_EXAMPLES_WITH_VIEWS:
            view_counts[index] = len(VIEW_WEIGHTS)
    return view_counts


def compute_group_id(group: Label | None) -> str | None:
    """Return a hash, since a group's name may identify a person and a model file is shared."""
    if group is None:
        return None
    return hashlib.sha256(normalize_label(group).encode(errors="surrogatepass")).hexdigest()[:16]


def describe_repeats(repeat_count: int) -> list[str]:
    return [f"Left out {repeat_count} image(s) that their class already has."] if repeat_count else []

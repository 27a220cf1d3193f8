"""Groups: the images of a class that show one object, such as a burst or the frames of a video."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from handful.classifier.signatures import SignatureWhitener, correlate_aligned
from handful.encoders.encoder import FEATURE_MAP_SIZE

_WHITENING_SAMPLE_COUNT = 512
_MIN_OBJECTS_TO_WHITEN, _PROBES_PER_CLASS = 8, 32
_NULL_SAMPLE_COUNT = 32
_MAX_NULL_LEVEL = 0.3  # Above this, the classes show the same scenes.
_ROWS_PER_CHUNK, _ROWS_PER_ALIGNMENT = 256, 8
# The ranks, by unaligned similarity, of the images that one image is aligned with. The higher ranks connect
# the parts of a long burst.
_CANDIDATE_RANKS = torch.tensor([*range(12), *(2**power for power in range(4, 11))])
# An image's background is its correlation with the fifth closest image of those below _BACKGROUND_LIMIT.
_BACKGROUND_RANK, _BACKGROUND_LIMIT = 5, 0.4
# Contrast is (correlation - background) / (1 - background). Weak links form a group if one of them is strong.
_WEAK_CONTRAST, _STRONG_CONTRAST = 0.2, 0.4
# A video has at least this many frames, neighbours that match closely, and ends that no longer match.
_VIDEO_MIN_FRAMES = 5
_VIDEO_NEIGHBOUR_CORRELATION, _VIDEO_NEIGHBOUR_COSINE, _VIDEO_END_CORRELATION = 0.5, 0.95, 0.25
_VIDEO_LINK_COSINE = 0.9


class Links(NamedTuple):
    """Each of N images beside its K candidates."""

    pairs: Tensor  # [2, N, K], image indices
    correlations: Tensor  # [N, K]
    contrasts: Tensor  # [N, K]


def apply_group_ids(detected_groups: Tensor, group_ids: Sequence[str | None]) -> Tensor:
    """Return group indices [N] from 0. `group_ids` win; an unnamed image follows its detected group."""
    pairs = list(zip(detected_groups.tolist(), group_ids, strict=True))
    inherited = {group: group_id for group, group_id in pairs if group_id}
    indices: dict[str | int, int] = {}
    keys = (group_id or inherited.get(group, group) for group, group_id in pairs)
    return torch.tensor([indices.setdefault(key, len(indices)) for key in keys])


def detect_groups(signatures: Tensor, embeddings: Tensor, targets: Tensor) -> Tensor:
    """Return each image's group [N], as the lowest index in that group.

    `signatures` are [N, C, H, W], and an all-zero one joins no group. `embeddings` [N, D] have unit norm.
    """
    groups = torch.arange(len(targets))
    usable = signatures.flatten(1).any(1).nonzero()[:, 0]
    ordered = usable[targets[usable].argsort(stable=True)]
    members_by_class = ordered.split(targets[ordered].unique_consecutive(return_counts=True)[1].tolist())
    if all(len(members) < 2 for members in members_by_class):
        return groups
    sample = _interleave_classes(members_by_class)[:_WHITENING_SAMPLE_COUNT]
    weights = 1 / targets[sample].bincount()[targets[sample]]
    shared_whitener = SignatureWhitener.fit(signatures[sample], weights)
    null_sample = sample[:_NULL_SAMPLE_COUNT]
    null_level = _compute_null_level(shared_whitener.transform(signatures[null_sample]), targets[null_sample])

    def detect_class_groups(members: Tensor, whitener: SignatureWhitener) -> Tensor:
        if len(members) < 2:
            return members
        maps = whitener.transform(signatures[members])
        links = _find_links(maps, embeddings[members], null_level)
        components = _connect_links(links, len(members))
        if links.correlations.amax(1).median() > _VIDEO_NEIGHBOUR_CORRELATION:
            components = _join_video_frames(components, maps, embeddings[members])
        return members[components]

    whiteners = [shared_whitener] * len(members_by_class)
    # Whitening on a few objects removes those objects. Then each class gets less weight in its own whitener.
    if (class_weight := len(members_by_class) / _MIN_OBJECTS_TO_WHITEN) < 1:
        class_masks = (targets[sample] == targets[members[0]] for members in members_by_class)
        class_whiteners = [
            SignatureWhitener.fit(signatures[sample], weights * torch.where(mask, class_weight, 1.0))
            for mask in class_masks
        ]
        probes = (members[:_PROBES_PER_CLASS] for members in members_by_class)
        probe_groups = torch.cat(list(map(detect_class_groups, probes, class_whiteners)))
        if len(probe_groups.unique()) < _MIN_OBJECTS_TO_WHITEN:
            whiteners = class_whiteners
    groups[ordered] = torch.cat(list(map(detect_class_groups, members_by_class, whiteners)))
    return groups


def _interleave_classes(members_by_class: Sequence[Tensor]) -> Tensor:
    ranks = torch.cat([torch.arange(len(members)) for members in members_by_class])
    return torch.cat(list(members_by_class))[ranks.argsort(stable=True)]


def _compute_null_level(maps: Tensor, targets: Tensor) -> float:
    """Return the correlation that 5% of unrelated pairs exceed, which adapts the thresholds to the encoder.

    A pair is unrelated if its classes differ, or if one map is rolled by half its side. The higher counts.
    """
    rolled = maps.unflatten(2, (FEATURE_MAP_SIZE, -1)).roll([FEATURE_MAP_SIZE // 2] * 2, (2, 3)).flatten(2)
    is_same_class = targets[:, None] == targets
    correlations = correlate_aligned(maps, torch.where(is_same_class[..., None, None], rolled, maps))
    parts = (correlations[is_same_class], correlations[~is_same_class])
    return min(_MAX_NULL_LEVEL, max(0.0, *(float(part.quantile(0.95)) for part in parts if len(part))))


def _find_links(maps: Tensor, embeddings: Tensor, null_level: float) -> Links:
    """Align each image of one class with its candidates."""
    image_count, flat = len(maps), maps.flatten(1)
    ranks = _CANDIDATE_RANKS[image_count - 1 > _CANDIDATE_RANKS]
    candidates = torch.empty(image_count, len(ranks), dtype=torch.int64)
    correlations, backgrounds = torch.empty(candidates.shape), torch.full((image_count,), null_level)
    for rows in torch.arange(image_count).split(_ROWS_PER_CHUNK):
        similarities = (flat[rows] @ flat.T).scatter_(1, rows[:, None], -torch.inf)
        order = (similarities + embeddings[rows] @ embeddings.T).argsort(1, descending=True)
        candidates[rows] = order[:, ranks]
        for part in rows.split(_ROWS_PER_ALIGNMENT):
            correlations[part] = correlate_aligned(maps[part], maps[candidates[part]])
        if image_count > _BACKGROUND_RANK:
            similarities.scatter_(1, candidates[rows], correlations[rows])
            similarities[similarities >= _BACKGROUND_LIMIT] = 0
            backgrounds[rows] = similarities.topk(_BACKGROUND_RANK).values[:, -1].clamp_min(null_level)
    background = (backgrounds[:, None] + backgrounds[candidates]) / 2
    pairs = torch.stack([torch.arange(image_count)[:, None].expand_as(candidates), candidates])
    return Links(pairs, correlations, (correlations - background) / (1 - background).clamp_min(1e-3))


def _connect_links(links: Links, image_count: int) -> Tensor:
    indices = torch.arange(image_count)
    components = _merge_components(indices, links.pairs[:, links.contrasts > _WEAK_CONTRAST])
    is_confirmed = torch.isin(components, components[links.contrasts.amax(1) > _STRONG_CONTRAST])
    return torch.where(is_confirmed, components, indices)


def _join_video_frames(components: Tensor, maps: Tensor, embeddings: Tensor) -> Tensor:
    """In a class that holds a video the pose changes, so the embeddings link what the signatures cannot."""
    long_groups = (components.bincount() >= _VIDEO_MIN_FRAMES).nonzero()[:, 0]
    samples = ((components == group).nonzero()[:_PROBES_PER_CLASS, 0] for group in long_groups)
    if not any(_is_video(maps[sample], embeddings[sample]) for sample in samples):
        return components
    for rows in torch.arange(len(maps)).split(_ROWS_PER_CHUNK):
        row_indices, columns = (embeddings[rows] @ embeddings.T > _VIDEO_LINK_COSINE).nonzero().T
        components = _merge_components(components, torch.stack([rows[row_indices], columns]))
    return components


def _is_video(maps: Tensor, embeddings: Tensor) -> bool:
    if (embeddings @ embeddings.T).topk(2).values[:, 1].median() < _VIDEO_NEIGHBOUR_COSINE:
        return False
    farthest = (maps.flatten(1) @ maps.flatten(1).T).argmin(1)
    return bool(correlate_aligned(maps, maps[farthest, None]).min() < _VIDEO_END_CORRELATION)


def _merge_components(components: Tensor, pairs: Tensor) -> Tensor:
    """Merge the components that `pairs` [2, L] connect. A component is identified by its lowest index."""
    while not torch.equal(*(ends := components[pairs])):
        components = components.scatter_reduce(0, ends.amax(0), ends.amin(0), "amin")
        while not torch.equal(components, roots := components[components]):
            components = roots
    return components

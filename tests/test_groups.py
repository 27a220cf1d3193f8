"""Repeated shots of one object: their detection, named groups, and their effect on every metric."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from feature_generation import build_support_set, fit_feature_model, sample_features
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels
from PIL import Image
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from handful import Classifier, HandfulError, load, write_report
from handful.classifier.grouping import _merge_components, detect_groups
from handful.classifier.model_selection import NO_FOLD, assign_folds
from handful.classifier.signatures import SIGNATURE_SHAPE, compute_signatures, correlate_aligned
from handful.data.sources import read_labelled_images

CLASS_COLORS = {"red": (170, 90, 90), "green": (90, 170, 90), "blue": (90, 90, 170)}


def generate_object(color, generator):
    pattern = np.clip(generator.normal(color, 45, (10, 10, 3)), 0, 255).astype(np.uint8)
    return Image.fromarray(pattern).resize((96, 96), Image.Resampling.BICUBIC)


def generate_shot(image, generator):
    """Return a shifted, re-exposed and recompressed copy of `image`."""
    left, top = generator.integers(0, 3, 2).tolist()
    pixels = np.asarray(image.crop((left, top, left + 94, top + 94))) * generator.uniform(0.9, 1.1)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(stream := io.BytesIO(), "JPEG", quality=85)
    return Image.open(stream)


def generate_bursts(object_count, shot_count, seed=0):
    generator = np.random.default_rng(seed)
    objects = [
        (generate_object(color, generator), name)
        for name, color in CLASS_COLORS.items()
        for _ in range(object_count)
    ]
    shots = [(generate_shot(image, generator), name) for image, name in objects for _ in range(shot_count)]
    return [image for image, _ in shots], [name for _, name in shots]


def generate_signatures(object_indices, noise_std=0.7):
    objects = torch.randn(int(object_indices.max()) + 1, *SIGNATURE_SHAPE)
    maps = objects[object_indices] + noise_std * torch.randn(len(object_indices), *SIGNATURE_SHAPE)
    return compute_signatures(maps).to(torch.int8)


def assign_group_ids(support_set, groups):
    pairs = zip(support_set.examples, groups.tolist(), strict=True)
    return replace(support_set, examples=[replace(example, group_id=str(group)) for example, group in pairs])


def write_test_report(model, directory, *data, groups=None):
    return write_report(model, directory / "report.html", *data, groups=groups, attacked=0)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@given(st.integers(1, 30), st.integers(0, 40), st.integers(0, 99))
def test_components_match_scipy(node_count, edge_count, seed):
    pairs = np.random.default_rng(seed).integers(node_count, size=(2, edge_count))
    expected = connected_components(coo_array((np.ones(edge_count), pairs), (node_count,) * 2), False)[1]
    actual = _merge_components(torch.arange(node_count), torch.from_numpy(pairs))
    assert actual.unique(return_inverse=True)[1].tolist() == expected.tolist()


def test_aligned_correlation_matches_explicit_shifts():
    first = torch.randn(SIGNATURE_SHAPE)
    second = first.roll(1, 2) + torch.randn(SIGNATURE_SHAPE)
    cosines = []
    for row_shift in np.linspace(-1, 1, 5):
        for column_shift in np.linspace(-1, 1, 5):
            shifted = ndimage.shift(first.numpy(), (0, row_shift, column_shift), order=1, cval=np.nan)
            overlap = ~np.isnan(shifted)
            cosines.append(F.cosine_similarity(torch.from_numpy(shifted[overlap]), second[overlap], 0))
    actual = correlate_aligned(first.flatten(1)[None], second.flatten(1)[None, None])
    assert float(actual) == pytest.approx(float(max(cosines)), abs=1e-4)
    assert float(actual) > 0.65


@pytest.mark.parametrize(("class_count", "object_count", "shot_count"), [(2, 1, 40), (2, 60, 3), (40, 2, 2)])
def test_detected_groups_match_true_objects(class_count, object_count, shot_count):
    objects = torch.arange(class_count * object_count).repeat_interleave(shot_count)
    embeddings = F.normalize(torch.randn(len(objects), 64))
    groups = detect_groups(generate_signatures(objects), embeddings, objects // object_count)
    assert torch.equal(groups, objects * shot_count)


def test_detected_group_never_spans_classes_and_skips_missing_signatures():
    objects = torch.arange(12).repeat_interleave(4)
    signatures, targets = generate_signatures(objects), torch.arange(48) // 2 % 2
    signatures[:2] = 0
    groups = detect_groups(signatures, F.normalize(torch.randn(48, 64)), targets)
    assert groups.tolist() == [0, 1, *(index // 2 * 2 for index in range(2, 48))]


def test_video_with_missing_frames_is_one_group():
    keyframes = torch.randn(8, 30, *SIGNATURE_SHAPE)
    frames = keyframes.unfold(1, 4, 1).sum(-1)[:, [*range(10), *range(16, 27)]].flatten(0, 1)
    targets = torch.arange(8).repeat_interleave(21)
    embeddings = F.normalize(torch.randn(8, 64)[targets] + 0.1 * torch.randn(len(targets), 64))
    assert torch.equal(detect_groups(compute_signatures(frames), embeddings, targets), targets * 21)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), min_size=2, max_size=40))
def test_folds_never_split_group_or_contain_entire_class(rows):
    labels, groups = torch.tensor(rows).T
    folds = assign_folds(assign_group_ids(build_support_set(torch.zeros(len(rows), 2), labels), groups))
    for group in groups.unique():
        assert len(folds[groups == group].unique()) == 1
    for fold in folds[folds != NO_FOLD].unique():
        assert torch.equal(labels[folds != fold].unique(), labels.unique())


def test_group_counts_as_one_example():
    class_means = 0.4 * torch.randn(4, 48)
    features, labels = sample_features(class_means, 5)
    indices = torch.arange(20).repeat_interleave(torch.tensor([30, 1, 3, 1] * 5))
    distinct_set = build_support_set(features, labels)
    repeated_set = build_support_set(features[indices], labels[indices])
    # Fingerprints decide the folds, so each repeat's must sort beside that of its source.
    examples = [
        replace(example, fingerprint=distinct_set.examples[index].fingerprint + example.name)
        for example, index in zip(repeated_set.examples, indices, strict=True)
    ]
    repeated_set = assign_group_ids(replace(repeated_set, examples=examples), indices)
    expected, actual = fit_feature_model(distinct_set), fit_feature_model(repeated_set)
    assert actual.summary.object_counts == expected.summary.counts
    assert actual.summary.accuracy_interval == pytest.approx(expected.summary.accuracy_interval, abs=1e-5)
    assert actual.summary.confusions == expected.summary.confusions
    queries = sample_features(class_means, 20)[0]
    torch.testing.assert_close(
        actual.score_features(queries), expected.score_features(queries), atol=1e-3, rtol=1e-3
    )


def test_bursts_are_counted_once_and_do_not_make_new_objects_unknown(encoder_config):
    model = Classifier(**encoder_config).fit(*generate_bursts(5, 3))
    assert model.summary_.object_counts == dict.fromkeys(CLASS_COLORS, 5)
    assert "15 distinct objects" in model.describe()
    assert model.summary_.accuracy_interval[0] < 0.8
    predictions = model.classify(generate_bursts(20, 1, seed=1)[0])
    assert np.mean([prediction.unknown for prediction in predictions]) < 0.15


@pytest.mark.parametrize("object_count", [1, 2])
def test_too_few_objects_give_recommendation_instead_of_accuracy(encoder_config, object_count):
    model = Classifier(**encoder_config).fit(*generate_bursts(object_count, 5))
    assert (model.summary_.accuracy, model.summary_.accuracy_interval) == (None, None)
    assert f"{5 - object_count} more of blue" in model.describe()


def test_named_groups_override_detection_and_are_saved_as_hashes(encoder_config, tmp_path):
    images, labels = generate_bursts(2, 3)
    assert Classifier(**encoder_config).fit(images, labels, range(18)).summary_.object_counts["red"] == 6
    groups = ["patient Smith", None, np.nan, "patient Smith", "", "patient Smith", *[None] * 12]
    Classifier(**encoder_config).fit(images, labels, groups=groups).save(tmp_path / "model")
    assert b"Smith" not in (tmp_path / "model").read_bytes()
    model = load(tmp_path / "model").add(generate_bursts(1, 1, seed=1)[0][:1], "red", "patient Smith")
    assert model.summary_.object_counts == {"blue": 2, "green": 2, "red": 1}


@pytest.mark.parametrize(("groups", "message"), [([1], "15 images but 1 groups"), ([[1]] * 15, "text")])
def test_invalid_groups_are_rejected(encoder_config, train_directory, groups, message):
    with pytest.raises(HandfulError, match=message):
        Classifier(**encoder_config).fit(train_directory, groups=groups)


def test_csv_group_column_defines_groups(cli, encoder_options, train_directory, tmp_path):
    rows = [
        f"{path};{label};{[label, label, '', 'NA', 'NA'][index % 5]}"
        for index, (path, label) in enumerate(zip(*list_files_and_labels(train_directory), strict=True))
    ]
    (tmp_path / "list.csv").write_text("\n".join(["Path;Label;Group", *rows]))
    assert read_labelled_images(tmp_path / "list.csv").groups[:3] == ["blue", "blue", None]
    result = cli("fit", tmp_path / "list.csv", "-o", tmp_path / "model", *encoder_options)
    assert "12 distinct objects" in result.stdout


def test_report_and_validation_exclude_repeated_shots(encoder_config, tmp_path):
    (shots, labels), (new_shots, new_labels) = generate_bursts(5, 2), generate_bursts(4, 2, seed=1)
    test_data = shots[1::2] + new_shots, labels[1::2] + new_labels
    model = Classifier(**encoder_config).fit(shots[::2], labels[::2], validation=test_data)
    validation = model.summary_.validation
    assert (validation.image_count, validation.seen_count, validation.repeat_count) == (12, 15, 12)
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").model_.support_set.signatures[0].nbytes <= 8000
    metrics = write_test_report(load(tmp_path / "model"), tmp_path, *test_data)
    assert (metrics.accuracy.total, metrics.test_set.seen_count, metrics.test_set.repeat_count) == (
        12,
        15,
        12,
    )


def test_fit_succeeds_when_all_validation_images_are_repeats(encoder_config, tmp_path):
    shots, labels = generate_bursts(5, 2)
    model = Classifier(**encoder_config).fit(shots[::2], labels[::2], validation=(shots[1::2], labels[1::2]))
    assert "No validation image shows a new object" in model.describe()
    with pytest.raises(HandfulError, match="repeated shots"):
        write_test_report(model, tmp_path, shots[1::2], labels[1::2])


def test_report_excludes_named_group_of_support_set(
    encoder_config, train_directory, test_directory, tmp_path
):
    model = Classifier(**encoder_config).fit(train_directory, groups=range(15))
    groups = [0, "a", "a", *[None] * 9]
    test_set = write_test_report(model, tmp_path, test_directory, groups=groups).test_set
    assert (len(test_set.samples), test_set.seen_count, test_set.repeat_count) == (10, 1, 1)


def test_version_1_model_finds_repeats_by_pixel_hash(request, train_directory, test_directory, tmp_path):
    data_directory = shutil.copytree(test_directory, tmp_path / "data")
    shutil.copytree(train_directory, data_directory, dirs_exist_ok=True)
    model = load(request.path.with_name("released") / "model-1.safetensors")
    test_set = write_test_report(model, tmp_path, data_directory).test_set
    assert (len(test_set.samples), test_set.seen_count) == (12, 15)


def test_distinct_group_names_override_detected_repeats_in_report(encoder_config, tmp_path):
    shots, labels = generate_bursts(5, 2)
    model = Classifier(**encoder_config).fit(shots[::2], labels[::2], groups=range(15))
    groups = [*range(100, 110), *[None] * 5]
    test_set = write_test_report(model, tmp_path, shots[1::2], labels[1::2], groups=groups).test_set
    assert (len(test_set.samples), test_set.seen_count) == (10, 5)

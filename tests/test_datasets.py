import functools
import hashlib
import http.server
import io
import os
import pickle
import shutil
import struct
import tarfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from image_generation import write_image_dataset
from PIL import Image

from handful import HandfulError
from handful.data import decoding
from handful.data.splits import SPLITS
from handful.datasets import opening
from handful.datasets.benchmarks import BENCHMARKS, Download
from handful.datasets.opening import open_dataset, split_classes
from handful.datasets.unpickling import load_pickle

CLASS_SIZE = 3


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path_factory):
    """Return an empty cache, and reduce the benchmarks to three images in each class."""
    monkeypatch.setenv("HANDFUL_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    for name in ("cifar-fs", "fc100", "mini-imagenet"):
        monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], per_class=CLASS_SIZE))
    return cache


def load_all_images(dataset):
    return dataset.images(np.arange(len(dataset.labels)))


def list_intensities(dataset):
    return (load_all_images(dataset)[:, 0, 0, 0] * 255).round().int().tolist()


def write_gray_image(path, intensity):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 9), (intensity,) * 3).save(path, "PNG")


def write_archive(directory, output_path, archive_format="gztar"):
    return shutil.make_archive(str(output_path), archive_format, directory.parent, directory.name)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("cifar-fs", [64, 16, 20]),
        ("fc100", [60, 20, 20]),
        ("mini-imagenet", [64, 16, 20]),
        ("tiered-imagenet", [351, 97, 160]),
        ("cub", [100, 50, 50]),
    ],
)
def test_splits_have_official_sizes_and_disjoint_classes(name, sizes):
    assert [len(BENCHMARKS[name].list_classes(split)) for split in SPLITS] == sizes
    assert len(set(BENCHMARKS[name].list_classes("all"))) == sum(sizes)


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    """Return a directory with a small CIFAR-100 in each of its formats."""
    root = tmp_path_factory.mktemp("cifar")
    names = sorted(BENCHMARKS["cifar-fs"].list_classes("all"))
    pixels = np.random.default_rng(0).integers(0, 256, (100 * CLASS_SIZE, 3, 32, 32), dtype=np.uint8)
    labels = np.arange(len(pixels)) % 100
    pickles, binary = root / "cifar-100-python", root / "cifar-100-binary"
    pickles.mkdir()
    binary.mkdir()
    (pickles / "meta").write_bytes(pickle.dumps({"fine_label_names": names}, 2))
    (binary / "fine_label_names.txt").write_text("\n".join(names))
    for split, rows in (("train", slice(200)), ("test", slice(200, None))):
        flat_pixels = pixels[rows].reshape(-1, 3072)
        (pickles / split).write_bytes(
            pickle.dumps({"data": flat_pixels, "fine_labels": labels[rows].tolist()}, 2)
        )
        np.column_stack([labels[rows] // 5, labels[rows], flat_pixels]).astype(np.uint8).tofile(
            binary / f"{split}.bin"
        )
        for index, (label, image) in enumerate(zip(labels[rows], pixels[rows], strict=True)):
            (directory := root / "directories" / "nested" / split / names[label]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image.transpose(1, 2, 0)).save(directory / f"butterfly_fish_{index}.png")
    write_archive(pickles, root / "archive" / "cifar-100-python")
    write_archive(root / "directories", root / "zipped" / "cifar100", "zip")
    return root


@pytest.mark.parametrize("name", ["cifar-fs", "FC100"])
@pytest.mark.parametrize(
    "layout",
    ["cifar-100-python", "cifar-100-binary", "archive", "archive/cifar-100-python.tar.gz", "zipped", "."],
)
def test_cifar_formats_give_the_same_images_in_the_same_order(cifar, name, layout):
    expected, dataset = open_dataset(name, cifar / "directories"), open_dataset(name, cifar / layout)
    assert dataset.classes == BENCHMARKS[name.lower()].list_classes("test")
    assert not dataset.partial
    assert np.array_equal(dataset.labels, np.arange(20).repeat(CLASS_SIZE))
    assert torch.equal(load_all_images(dataset), load_all_images(expected))


@pytest.mark.parametrize("split", SPLITS)
def test_class_named_train_excludes_the_split_named_train(cifar, split):
    dataset = open_dataset("cifar-fs", cifar / "directories", split)
    assert set(np.bincount(dataset.labels)) == {CLASS_SIZE}


def test_cifar_pickle_cannot_run_code(cifar, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root = shutil.copytree(cifar / "cifar-100-python", tmp_path / "data")
    (root / "train").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(HandfulError, match="would run"):
        open_dataset("cifar-fs", root)
    assert not (tmp_path / "ran").exists()


def test_missing_images_are_reported_unless_partial_is_set(cifar, tmp_path):
    root = shutil.copytree(cifar / "directories", tmp_path / "data")
    shutil.rmtree(root / "nested" / "test" / "bed")
    for split in ("train", "test"):
        shutil.rmtree(root / "nested" / split / "baby")
    for _ in ("cache miss", "cache hit"):
        with pytest.raises(HandfulError, match=r"(?s)partial=True.*missing: baby.*bed \(2\)"):
            open_dataset("cifar-fs", root)
        dataset = open_dataset("cifar-fs", root, partial=True)
        assert dataset.partial
        assert (len(dataset.classes), dataset.classes[0]) == (19, "bed")


def test_two_copies_under_one_root_are_refused(cifar, tmp_path):
    for copy in "ab":
        shutil.copytree(cifar / "directories", tmp_path / copy)
    with pytest.raises(HandfulError, match="two copies"):
        open_dataset("cifar-fs", tmp_path, partial=True)


def test_truncated_archive_is_reported(cifar, tmp_path):
    (file := tmp_path / "cifar.tgz").write_bytes(
        (cifar / "archive/cifar-100-python.tar.gz").read_bytes()[:9000]
    )
    with pytest.raises(HandfulError, match=r"Cannot unpack.*cifar\.tgz"):
        open_dataset("cifar-fs", file)


def test_cache_is_reused_rebuilt_and_written_atomically(cifar, tmp_path, cache_directory, monkeypatch):
    root = shutil.copytree(cifar / "directories", tmp_path / "data")
    expected_images = load_all_images(open_dataset("cifar-fs", root))
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "try_decode_image", None)
        assert isinstance(open_dataset("cifar-fs", root).records, np.memmap)
    (cache_path,) = cache_directory.glob("*.npy")
    cache_path.write_bytes(cache_path.read_bytes()[:5000])
    assert torch.equal(load_all_images(open_dataset("cifar-fs", root)), expected_images)

    changed_path = next(root.glob("nested/train/bed/*"))
    changed_path.write_text("broken")
    with pytest.raises(HandfulError, match=f"bed.{changed_path.name}"):
        open_dataset("cifar-fs", root)
    assert list(cache_directory.glob("[!.]*")) == [cache_path]
    assert not list(cache_directory.glob("*.part"))
    write_gray_image(changed_path, 7)
    assert (load_all_images(open_dataset("cifar-fs", root)) == 7 / 255).flatten(1).all(1).sum() == 1
    assert len(list(cache_directory.glob("*.npy"))) == 1


def test_concurrent_callers_build_the_cache_once(cifar, monkeypatch):
    built_paths, write_cache = [], opening.write_cache

    def write_with_delay(path, *arguments):
        built_paths.append(path)
        time.sleep(0.2)
        return write_cache(path, *arguments)

    monkeypatch.setattr(opening, "write_cache", write_with_delay)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(open_dataset, ["cifar-fs"] * 2, [cifar / "cifar-100-binary"] * 2)
    assert (len(built_paths), first.digest) == (1, second.digest)


def test_download_checksum_is_verified(cifar, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=cifar / "archive")
    digest = hashlib.md5((cifar / "archive/cifar-100-python.tar.gz").read_bytes()).hexdigest()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/cifar-100-python.tar.gz"
        for name, checksum in (("fc100", "0" * 32), ("cifar-fs", digest)):
            monkeypatch.setitem(
                BENCHMARKS, name, replace(BENCHMARKS[name], download=Download(url, f"md5:{checksum}"))
            )
        with pytest.raises(HandfulError, match=r"checksum does not match.*Put the file at"):
            open_dataset("fc100")
        assert len(open_dataset("cifar-fs").labels) == 20 * CLASS_SIZE
        server.shutdown()
    assert len(open_dataset("cifar-fs", split="val").labels) == 16 * CLASS_SIZE


MINI_CLASSES = BENCHMARKS["mini-imagenet"].list_classes("test")
RANKS = (2, 3, 6)


def write_mini_list(root):
    rows = [f"{name}{rank:08}.jpg,{name}\n" for name in MINI_CLASSES for rank in RANKS]
    (root / "test.csv").write_text("filename,label\n" + "".join(rows))


def write_imagenet(root, classes):
    for name in classes:
        for rank, number in enumerate((5, 9, 10, 72, 100, 3000), 1):
            write_gray_image(root / "train" / name / f"{name}_{number}.JPEG", 10 * rank)
        write_gray_image(root / "val" / name / "ILSVRC2012_val_00000001.JPEG", 255)


def test_mini_imagenet_follows_its_lists(tmp_path):
    for name in MINI_CLASSES:
        for rank in RANKS:
            write_gray_image(tmp_path / "images" / f"{name}{rank:08}.jpg", 10 * rank)
    write_mini_list(tmp_path)
    dataset = open_dataset("miniImageNet", tmp_path)
    assert (dataset.size, list_intensities(dataset), dataset.partial) == (84, [20, 30, 60] * 20, False)
    (tmp_path / "images" / f"{MINI_CLASSES[3]}00000006.jpg").unlink()
    with pytest.raises(HandfulError, match=f"{MINI_CLASSES[3]}00000006.jpg"):
        open_dataset("mini-imagenet", tmp_path)


def test_mini_imagenet_is_resampled_without_its_lists(tmp_path):
    write_imagenet(tmp_path, MINI_CLASSES)
    sampled = open_dataset("mini-imagenet", tmp_path)
    assert sampled.partial
    assert "sampled from ImageNet" in sampled.notes[0]
    write_mini_list(tmp_path)
    dataset = open_dataset("mini-imagenet", tmp_path)
    assert (list_intensities(dataset), dataset.partial) == ([20, 30, 60] * 20, False)


@pytest.mark.parametrize("layout", ["directories", "class tars", "one tar"])
def test_tiered_imagenet_is_read_from_imagenet(tmp_path, layout):
    classes = BENCHMARKS["tiered-imagenet"].list_classes("test")[:4]
    write_imagenet(root := tmp_path / "directories", [*classes, "n00000000"])
    if layout != "directories":
        for directory in (root / "train").iterdir():
            shutil.make_archive(str(tmp_path / "tars" / directory.name), "tar", directory)
        root = tmp_path / "tars"
    if layout == "one tar":
        with tarfile.open(tmp_path / "ILSVRC2012_img_train.tar", "w") as archive:
            for class_archive in root.iterdir():
                archive.add(class_archive, class_archive.name)
        root = tmp_path / "ILSVRC2012_img_train.tar"
    with pytest.raises(HandfulError, match="156 of 160 classes are missing"):
        open_dataset("tiered-imagenet", root)
    dataset = open_dataset("tiered-imagenet", root, partial=True)
    assert dataset.classes == classes
    assert sorted(list_intensities(dataset)) == sorted([10, 20, 30, 40, 50, 60] * 4)
    assert isinstance(dataset.records, np.memmap)


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's `str`, and NumPy's modules under their names of version 1."""

    def save(self, value, *arguments):
        if isinstance(value, str | bytes):
            content = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(content)) + content)
        else:
            super().save(value, *arguments)


def write_pickle(path, content, protocol="python2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if protocol == "python2":
        Python2Pickler(stream := io.BytesIO(), 2).dump(content)
        path.write_bytes(stream.getvalue().replace(b"numpy._core", b"numpy.core"))
    else:
        path.write_bytes(pickle.dumps(content, protocol))


def generate_pixels(labels):
    """Return RGB images whose red value is their label."""
    colors = np.array([(label, 150, 250) for label in labels], np.uint8)
    return np.tile(colors[:, None, None], (1, 6, 6, 1))


def get_class_colors(dataset):
    colors = (load_all_images(dataset)[:, :, 0, 0] * 255).round().int().tolist()
    return [(dataset.classes[label], *color) for label, color in zip(dataset.labels, colors, strict=True)]


@pytest.mark.parametrize("protocol", ["python2", 0, 2, 4, 5])
def test_restricted_unpickler_loads_arrays_scalars_and_containers(tmp_path, protocol):
    expected_array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3) * 200)
    content = {"array": expected_array, "indices": defaultdict(list, {1: [np.int64(7)]})}
    write_pickle(tmp_path / "content.pkl", content, protocol)
    actual = load_pickle(tmp_path / "content.pkl")
    assert (actual["array"].tolist(), actual["indices"]) == (expected_array.tolist(), {1: [7]})


@pytest.mark.parametrize("source", ["directory", "file", "zip", "gztar"])
@pytest.mark.parametrize("publisher", ["ren", "metaoptnet"])
def test_mini_imagenet_pickles_are_read_by_wordnet_id(tmp_path, publisher, source):
    root, names = tmp_path / "data", MINI_CLASSES[::-1]
    labels = [80 + index for index in range(20)] * CLASS_SIZE
    if publisher == "ren":  # The file name states another split.
        path = root / "mini-imagenet-cache-validation.pkl"
        class_indices = {name: list(range(index, len(labels), 20)) for index, name in enumerate(names)}
        write_pickle(path, {"image_data": generate_pixels(labels), "class_dict": class_indices})
    else:
        path = root / "miniImageNet_category_split_test.pickle"
        class_labels = dict(zip(names, labels, strict=False))
        write_pickle(path, {"data": generate_pixels(labels), "labels": labels, "catname2label": class_labels})
        (root / "miniImageNet_category_split_train_phase_test.pickle").write_text("must not be read")
    if source in {"zip", "gztar"}:
        write_archive(root, tmp_path / "archives" / "MiniImagenet", source)
    dataset = open_dataset(
        "mini-imagenet", {"directory": root, "file": path}.get(source, tmp_path / "archives")
    )
    expected_colors = [
        (name, 80 + names.index(name), 150, 250) for name in MINI_CLASSES for _ in range(CLASS_SIZE)
    ]
    assert (get_class_colors(dataset), dataset.partial, dataset.size) == (expected_colors, False, 84)


TIERED_DESCRIPTIONS = {
    "n02094433": "Yorkshire terrier",
    "n03954731": "plane, carpenter's plane, woodworking plane",
    "n02012849": "crane",  # ImageNet has another class with this description.
}


def write_tiered_split(root, images_name="train_images.npz", prefix=""):
    labels = np.array([2, 0, 1, 0], np.int32)
    content = {"label_specific": labels, "label_specific_str": list(TIERED_DESCRIPTIONS.values())}
    write_pickle(root / f"{prefix}train_labels.pkl", content)
    if images_name.endswith(".npz"):
        np.savez(root / images_name, images=generate_pixels(labels)[..., ::-1])
        return
    pngs = []
    for pixels in generate_pixels(labels):
        Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
        pngs.append(np.frombuffer(stream.getvalue(), np.uint8)[:, None])
    write_pickle(root / f"{prefix}{images_name}", pngs)


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize(
    ("images_name", "prefix"),
    [("train_images.npz", ""), ("train_images_png.pkl", ""), ("train_images_png.pkl", "tiered-imagenet-")],
)
def test_tiered_imagenet_arrays_give_rgb_images_and_wordnet_ids(tmp_path, images_name, prefix, is_archived):
    write_tiered_split(root := tmp_path / "data", images_name, prefix)
    (root / "test_labels.pkl").write_text("must not be read")
    source = write_archive(root, tmp_path / "tiered-imagenet", "tar") if is_archived else root
    dataset, names = open_dataset("tiered-imagenet", source, "train", partial=True), list(TIERED_DESCRIPTIONS)
    assert get_class_colors(dataset) == sorted((names[label], label, 150, 250) for label in (0, 0, 1, 2))


def test_tiered_imagenet_labels_without_names_give_numbered_classes(tmp_path, monkeypatch):
    benchmark = replace(BENCHMARKS["tiered-imagenet"], split_sizes=(351, 97, 160), min_class_size=1)
    monkeypatch.setitem(BENCHMARKS, "tiered-imagenet", benchmark)
    write_pickle(tmp_path / "val_labels.pkl", {"labels": list(range(351, 448))})
    np.savez_compressed(tmp_path / "val_images.npz", images=generate_pixels(range(97))[..., ::-1])
    expected_colors = [(f"tiered-imagenet-val-{index:03}", index, 150, 250) for index in range(97)]
    for _ in ("cache miss", "cache hit"):
        dataset = open_dataset("tiered-imagenet", tmp_path, "val")
        assert (get_class_colors(dataset), dataset.partial) == (expected_colors, False)
        assert "no class names" in dataset.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"train_images\.npz needs train_labels\.pkl"),
        ({"labels": [0]}, "1 labels for 4 images"),
        ({"targets": [0] * 4}, "an entry is missing"),
        ({"label_specific": [0] * 4, "label_specific_str": ["unicorn"]}, "'unicorn' is not a class"),
        ({"labels": np.array([0, 0, 0, None])}, "an array of dtype object"),
    ],
)
def test_malformed_tiered_imagenet_labels_are_reported(tmp_path, content, message):
    write_tiered_split(tmp_path)
    (tmp_path / "train_labels.pkl").unlink()
    if content:
        write_pickle(tmp_path / "train_labels.pkl", content)
    with pytest.raises(HandfulError, match=message):
        open_dataset("tiered-imagenet", tmp_path, "train", partial=True)


@pytest.mark.parametrize(
    ("name", "file_name", "message"),
    [
        ("mini-imagenet", "mini-imagenet-cache-train.pkl", r"cache-train\.pkl: it would run \w+\.mkdir"),
        ("tiered-imagenet", "train_labels.pkl", r"labels\.pkl: it would run \w+\.mkdir"),
        ("tiered-imagenet", "train_images_png.pkl", r"png\.pkl: it would run \w+\.mkdir"),
        ("tiered-imagenet", "train_images.npz", r"Cannot read .*images\.npz"),
    ],
)
def test_imagenet_array_files_cannot_run_code(tmp_path, name, file_name, message):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    write_tiered_split(tmp_path, "train_images_png.pkl")
    if file_name.endswith(".npz"):
        np.savez(tmp_path / file_name, images=np.array([Payload()]))
    else:
        write_pickle(tmp_path / file_name, Payload(), 4)
    with pytest.raises(HandfulError, match=message):
        open_dataset(name, tmp_path, "train", partial=True)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("is_archived", [False, True])
def test_cub_ignores_masks_and_unlisted_images(tmp_path, is_archived):
    root, classes = tmp_path / "CUB_200_2011", BENCHMARKS["cub"].list_classes("test")[:2]
    for name in classes:
        write_gray_image(root / "images" / name / "bird.jpg", 10)
        write_gray_image(root / "images" / name / "bird_rgb.jpg", 99)
        write_gray_image(root / "segmentations" / name / "bird.png", 255)
    (root / "images.txt").write_text(
        "".join(f"{image_id} {name}/bird.jpg\n" for image_id, name in enumerate(classes, 1))
    )
    dataset = open_dataset(
        "cub", write_archive(root, tmp_path / "out") if is_archived else root, partial=True, photo_size=50
    )
    assert (list_intensities(dataset), dataset.size) == ([10, 10], 50)


@pytest.mark.parametrize("is_archived", [False, True])
def test_cub_uses_its_official_test_images(tmp_path, is_archived):
    root, classes = tmp_path / "CUB_200_2011", BENCHMARKS["cub"].list_classes("test")[:2]
    files = [f"{name}/{name}_{letter}.jpg" for name in classes for letter in "cab"]
    for number, file in enumerate(files, 1):
        write_gray_image(root / "images" / file, 10 * number)
    (root / "images.txt").write_text(
        "".join(f"{image_id} {file}\n" for image_id, file in enumerate(files, 1))
    )
    (root / "train_test_split.txt").write_text("1 0\n2 1\n3 1\n4 1\n5 0\n6 0\n")
    source = write_archive(root, tmp_path / "out") if is_archived else root
    training, test = open_dataset("cub", source, partial=True, photo_size=20).split_by_image()
    assert (list_intensities(training), list_intensities(test)) == ([20, 30, 40], [10, 50, 60])
    assert list_intensities(test.select_classes(classes[::-1])) == [50, 60, 10]


@pytest.mark.parametrize("count", [2, 6, 16, 100])
def test_custom_classes_are_split_by_seed(count):
    names = [f"c{number}" for number in range(count)]
    splits = split_classes(names, 0)
    assert sorted(name for split in SPLITS for name in splits[split]) == sorted(names)
    assert len(splits["test"]) == {2: 2, 6: 5, 16: 5, 100: 20}[count]
    assert split_classes(names[::-1], 0) == splits
    assert count < 16 or split_classes(names, 1) != splits


def test_custom_duplicates_are_dropped(tmp_path):
    write_image_dataset(tmp_path, {"a": 3, "b": 2})
    shutil.copy(tmp_path / "a" / "0-0.png", tmp_path / "a" / "copy.png")
    dataset = open_dataset(tmp_path, photo_size=20)
    assert dataset.labels.tolist() == [0, 0, 0, 1, 1]
    assert "copy.png" in dataset.notes[0]


def test_custom_split_directories_are_used(tmp_path):
    write_image_dataset(tmp_path, {"train/a": 1, "train/b": 1, "test/c": 1, "test/d": 1})
    assert [open_dataset(tmp_path, split=split).classes for split in ("train", "test")] == [
        ["a", "b"],
        ["c", "d"],
    ]


@pytest.mark.parametrize(
    ("data", "message"), [("cifar", "Did you mean 'cifar-fs'"), ("mini-imagenet", "no official download")]
)
def test_unknown_name_or_missing_root_is_reported(data, message):
    with pytest.raises(HandfulError, match=message):
        open_dataset(data)

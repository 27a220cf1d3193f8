"""DataFrames, Hugging Face data sets and PyTorch data sets as images."""

import os
import subprocess
import sys
import threading
import time
import tracemalloc
import types
import zipfile

os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from image_generation import SCENE, list_files_and_labels
from PIL import Image
from sklearn.model_selection import cross_val_score
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from handful import Classifier, HandfulError, HandfulWarning, load, open_dataset, write_report
from handful.data import adapters
from handful.data.decoding import decode_image, decode_images, get_image_name
from handful.data.in_memory import collect_images, collect_labelled_images

CLASS_NAMES = ["red", "green", "blue"]  # Not sorted, so the indices differ from ImageFolder's.


class MapDataset(Dataset):
    def __init__(self, get_item, length):
        self.get_item, self.length = get_item, length

    def __getitem__(self, index):
        return self.get_item(index)

    def __len__(self):
        return self.length


class StreamDataset(IterableDataset):
    def __init__(self, get_item, length):
        self.get_item, self.length = get_item, length

    def __iter__(self):
        return map(self.get_item, range(self.length))


def build_frame(directory, **columns):
    paths, labels = list_files_and_labels(directory)
    return pd.DataFrame({"path": list(map(str, paths)), "label": labels} | columns)


def build_hugging_face(directory, is_embedded=True, decode=True, indices=None):
    paths, labels = list_files_and_labels(directory)
    cells = [{"bytes": path.read_bytes(), "path": None} if is_embedded else str(path) for path in paths]
    features = {"scan": datasets.Image(decode=decode), "kind": datasets.ClassLabel(names=CLASS_NAMES)}
    columns = {"scan": cells, "kind": indices or list(map(CLASS_NAMES.index, labels))}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def build_torch(directory, dataset_class, build_item):
    paths, labels = list_files_and_labels(directory)
    return dataset_class(lambda index: build_item(paths[index], labels[index]), len(paths))


def load_tensor(path):
    return torch.from_numpy(decode_image(path)).permute(2, 0, 1) / 255


def load_pillow(path):
    return Image.fromarray(decode_image(path))


def replace_paths(directory, convert):
    frame = build_frame(directory)
    return frame.assign(image=[convert(path) for path in list_files_and_labels(directory)[0]], path="old.png")


def build_array_dataset(directory):
    paths, labels = list_files_and_labels(directory)
    features = datasets.Features(img=datasets.Array3D((40, 40, 3), "uint8"), label=datasets.Value("string"))
    return datasets.Dataset.from_dict({"img": list(map(decode_image, paths)), "label": labels}, features)


def build_loader(build_item, **options):
    return lambda root: DataLoader(build_torch(root, MapDataset, build_item), **options)


SOURCES = {
    "frame": build_frame,
    "frame with other headers and index": lambda root: (
        build_frame(root, size=3).rename(columns={"path": "File Name", "label": "Class"}).set_axis([7] * 15)
    ),
    "frame with categories": lambda root: build_frame(root).astype("category"),
    "frame with one-hot labels": lambda root: pd.get_dummies(
        build_frame(root), columns=["label"], prefix="", prefix_sep=""
    ),
    "frame of Pillow images": lambda root: replace_paths(root, load_pillow),
    "frame of arrays": lambda root: replace_paths(root, decode_image),
    "frame from Parquet": lambda root: replace_paths(
        root, lambda path: {"bytes": path.read_bytes(), "path": None}
    ),
    "Hugging Face": build_hugging_face,
    "Hugging Face with paths": lambda root: build_hugging_face(root, is_embedded=False),
    "Hugging Face undecoded": lambda root: build_hugging_face(root, decode=False),
    "Hugging Face as tensors": lambda root: build_hugging_face(root).with_format("torch", columns=["kind"]),
    "Hugging Face as pandas": lambda root: build_hugging_face(root).with_format("pandas"),
    "Hugging Face reordered": lambda root: (
        build_hugging_face(root).select(range(14, -1, -1)).select(range(14, -1, -1))
    ),
    "Hugging Face from a frame": lambda root: datasets.Dataset.from_pandas(build_frame(root)),
    "Hugging Face of arrays": build_array_dataset,
    "Hugging Face iterable": lambda root: build_hugging_face(root).to_iterable_dataset().with_format("torch"),
    "Hugging Face iterable without features": lambda root: (
        build_hugging_face(root).to_iterable_dataset().map(lambda row: {"label": CLASS_NAMES[row["kind"]]})
    ),
    "Hugging Face with one split": lambda root: datasets.DatasetDict(train=build_hugging_face(root)),
    "ImageFolder": ImageFolder,
    "ImageFolder with a transform": lambda root: ImageFolder(root, transforms.ToTensor()),
    "nested Subset": lambda root: Subset(
        Subset(ImageFolder(root), range(14, -1, -1)), torch.arange(15).flip(0)
    ),
    "Subset of Hugging Face": lambda root: Subset(build_hugging_face(root), range(15)),
    "ConcatDataset": lambda root: ConcatDataset(
        [Subset(ImageFolder(root), range(start, start + 5)) for start in (0, 5, 10)]
    ),
    "tuples": lambda root: build_torch(root, MapDataset, lambda path, label: (load_pillow(path), label, 0)),
    "dicts": lambda root: build_torch(
        root,
        MapDataset,
        lambda path, label: {"mask": torch.ones(4, 4), "pixel_values": load_tensor(path), "labels": label},
    ),
    "iterable": lambda root: build_torch(root, StreamDataset, lambda path, label: (load_pillow(path), label)),
    "DataLoader": lambda root: DataLoader(ImageFolder(root, transforms.ToTensor()), batch_size=4),
    "DataLoader of dicts": build_loader(
        lambda path, label: {"image": load_tensor(path), "label": label}, batch_size=4
    ),
    "DataLoader of paths": build_loader(lambda path, label: (str(path), label), batch_size=2),
    "DataLoader of lists": build_loader(
        lambda path, label: (str(path), label), batch_size=2, collate_fn=list
    ),
    "DataLoader without batches": build_loader(
        lambda path, label: (load_tensor(path), label), batch_size=None
    ),
}


def list_pixels(images):
    return [decode_image(image).tobytes() for image in images]


@pytest.fixture
def model(model_file):
    return load(model_file)


@pytest.mark.parametrize("name", SOURCES)
def test_source_gives_the_pixels_and_labels_of_its_files(train_directory, name):
    paths, expected_labels = list_files_and_labels(train_directory)
    source = SOURCES[name](train_directory)
    data = collect_labelled_images(source, None)
    assert data.labels == expected_labels
    assert list_pixels(data.images) == list_pixels(collect_images(source)) == list_pixels(paths)
    assert collect_labelled_images(source, range(15)).labels == list(range(15))


@pytest.mark.parametrize("name", ["frame", "Hugging Face", "iterable"])
def test_source_serves_every_method(encoder_config, model, train_directory, test_directory, name):
    train, test = SOURCES[name](train_directory), SOURCES[name](test_directory)
    fitted = Classifier(**encoder_config).fit(train, validation=test)
    assert fitted.summary_.validation is not None
    np.testing.assert_array_equal(fitted.predict_proba(test), model.predict_proba(test_directory))
    np.testing.assert_array_equal(fitted.transform(test), model.transform(test_directory))
    assert fitted.score(test) == 1
    assert fitted.add(test).summary_.counts == dict.fromkeys(CLASS_NAMES, 9)
    expected_digest = open_dataset(train_directory, split="all", photo_size=16).digest
    assert open_dataset(train, split="all", photo_size=16).digest == expected_digest


def test_report_takes_data_sets(model, train_directory, test_directory, tmp_path):
    test, examples = build_hugging_face(test_directory), build_frame(train_directory)
    write_report(model, tmp_path / "report.html", test, attacked=0, examples=examples)
    assert all(name in (tmp_path / "report.html").read_text() for name in CLASS_NAMES)


def test_unlabelled_sources_are_predicted_and_need_labels_to_fit(model, test_directory):
    paths, labels = list_files_and_labels(test_directory)
    for source in (
        pd.Series(paths, index=range(12, 0, -1)),
        pd.DataFrame({0: paths}),
        build_hugging_face(test_directory).remove_columns("kind"),
        TensorDataset(torch.stack(list(map(load_tensor, paths)))),
        DataLoader(build_torch(test_directory, MapDataset, lambda path, _: load_tensor(path)), batch_size=3),
    ):
        assert model.predict(source).tolist() == labels
        assert model.score(source, pd.DataFrame({"y": labels})) == 1
        with pytest.raises(HandfulError, match="Pass a label for each image"):
            model.score(source)


def test_numeric_labels_keep_their_type(train_directory):
    values = [10, -1, 2] * 5
    for source in (
        build_frame(train_directory, label=values),
        build_frame(train_directory, label=pd.Categorical(values)),
        TensorDataset(torch.rand(15, 8, 8), torch.tensor(values)[:, None]),
    ):
        assert list(map(repr, collect_labelled_images(source, None).labels)) == list(map(repr, values))


def test_rows_without_label_or_image_are_omitted_with_their_groups(train_directory, model):
    frame = build_frame(
        train_directory, label=pd.array([None, *range(14)], "Int64"), group=[*"abcd", None] * 3
    )
    frame.loc[1, "path"] = None
    with pytest.warns(HandfulWarning) as records:
        data = collect_labelled_images(frame, None)
    assert [str(record.message) for record in records] == [
        "Left out 1 row(s) with no label, like The DataFrame, row 0.",
        "Left out 1 row(s) with no path, like The DataFrame, row 1.",
    ]
    assert (data.labels, data.groups[:4]) == (list(range(1, 14)), ["c", "d", None, "a"])
    assert list(model.stream(frame))[1].reason == "the path is empty"
    with pytest.warns(HandfulWarning, match="12 row"):
        data = collect_labelled_images(
            build_hugging_face(train_directory, indices=[-1] * 12 + [0, 1, 2]), None, range(15)
        )
    assert (data.labels, data.groups) == (CLASS_NAMES, [12, 13, 14])
    with pytest.raises(HandfulError, match=r"labels\[0\] must be text or a number"):
        collect_labelled_images(frame, frame.label)


def test_labels_and_groups_may_name_columns(train_directory, model):
    frame = build_frame(train_directory, grade=[1, 2, 3] * 5, patient=list("abcde") * 3)
    data = collect_labelled_images(frame, "grade", "patient")
    assert (data.labels, data.groups) == (frame.grade.tolist(), frame.patient.tolist())
    for method in (Classifier().fit, model.add, model.score):
        with pytest.raises(HandfulError, match=r"labels must name a column.*Did you mean 'grade'"):
            method(frame, "grades")
    assert collect_labelled_images(frame, "rust", known_classes=CLASS_NAMES).labels == ["rust"] * 15


def test_split_column_and_dataset_dict_keep_test_images_apart(train_directory, test_directory, model):
    frame = pd.concat(
        [build_frame(train_directory, split="train"), build_frame(test_directory, split="test")]
    )
    splits = datasets.DatasetDict(
        train=build_hugging_face(train_directory),
        validation=build_hugging_face(test_directory),
        test=build_hugging_face(train_directory, indices=[-1] * 15),
    )
    for source in (frame, splits):
        with pytest.warns(HandfulWarning, match="already split|no label"):
            counts = [
                len(collect_labelled_images(source, None, held_out=flag).images) for flag in (False, True)
            ]
        assert counts == [15, 12]
    with pytest.raises(HandfulError, match=r"images has the splits.*Pass one"):
        model.predict(splits)


def test_score_compares_class_names_with_indices(encoder_config, model, train_directory, test_directory):
    train, test = build_hugging_face(train_directory), build_hugging_face(test_directory)
    index_model = Classifier(**encoder_config).fit(train, train["kind"])
    assert index_model.predict(test).tolist() == list(test["kind"])
    assert index_model.score(test) == model.score(test, test["kind"]) == 1


def test_digit_class_names_are_not_confused_with_indices():
    source = TensorDataset(torch.rand(3, 8, 8), torch.arange(3))
    source.classes = ["2", "0", "1"]
    for known_classes, expected_labels in (([0, 1, 2], [0, 1, 2]), (["0", "1", "2"], source.classes)):
        assert collect_labelled_images(source, None, None, True, known_classes).labels == expected_labels


def test_target_transform_disables_class_names(train_directory):
    source = ImageFolder(train_directory, target_transform=lambda target: int(target > 0))
    assert collect_labelled_images(source, None).labels == [0] * 5 + [1] * 10


@pytest.mark.parametrize("classes", [["crane", "crane"], [("tench", "Tinca"), ("goldfish",)], ["only"]])
def test_unusable_class_names_leave_the_indices(classes):
    source = TensorDataset(torch.rand(2, 8, 8), torch.arange(2))
    source.classes = classes
    assert collect_labelled_images(source, None).labels == [0, 1]


def test_project_module_named_datasets_is_not_taken_for_hugging_face(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(Dataset=Dataset))
    assert collect_labelled_images(MapDataset(lambda index: (SCENE, index), 2), None).labels == [0, 1]


def test_label_column_is_selected_among_several_with_class_names():
    source = datasets.Dataset.from_dict(
        {"path": ["1.png", "2.png"], "fine_label": ["b", "a"], "group": ["x", "y"]}
    )
    source = source.class_encode_column("group")
    data = collect_labelled_images(source, None)
    assert (data.labels, data.groups) == (["b", "a"], ["x", "y"])
    source = source.rename_column("group", "coarse_label").class_encode_column("fine_label")
    assert collect_labelled_images(source, None, None, True, [0, 1]).labels == [1, 0]


def test_integer_groups_keep_their_names_beside_a_missing_one():
    frame = pd.DataFrame({"path": ["1.png", "2.png"], "label": ["a", "b"], "group": [7, None]})
    assert collect_labelled_images(frame, None).groups == ["7", None]


def test_loader_follows_its_sampler(train_directory):
    source = ImageFolder(train_directory, transforms.ToTensor())
    assert collect_labelled_images(DataLoader(source, sampler=[14, 0]), None).labels == ["red", "blue"]
    with pytest.raises(HandfulError, match="shuffled DataLoader"):
        collect_labelled_images(DataLoader(source, shuffle=True), source.targets)


def test_normalized_tensors_are_refused(model, test_directory):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    for method in (model.predict, model.add):
        with pytest.raises(HandfulError, match=r"1-0\.png: a float image must lie in \[0, 1\]"):
            method(ImageFolder(test_directory, transform))


def test_hugging_face_transform_is_reported_as_unused(train_directory):
    with pytest.warns(HandfulWarning, match="transform is not applied"):
        assert len(collect_images(build_hugging_face(train_directory).with_transform(lambda _: 1 / 0))) == 15


def test_hugging_face_image_inside_an_archive_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, archive.open("a.png", "w") as stream:
        Image.fromarray(SCENE).save(stream, "PNG")
    columns = {"image": [f"zip://a.png::{tmp_path / 'a.zip'}", None]}
    source = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    for images in (collect_images(source), collect_images(source.to_iterable_dataset())):
        assert np.array_equal(decode_image(images[0]), SCENE)
        assert images[1].reason == "the path is empty"


def test_failing_item_is_named_or_skipped(encoder_config, train_directory):
    def build_item(path, label):
        return load_pillow(path.with_name("missing.png") if path.match("red/0-1.png") else path), label

    source = build_torch(train_directory, MapDataset, build_item)
    with pytest.raises(HandfulError, match=r"image 11: .*missing\.png"):
        Classifier(**encoder_config).fit(source)
    with pytest.warns(HandfulWarning, match="Skipped image 11"):
        assert Classifier(**encoder_config).fit(source, skip_unreadable=True).summary_.counts["red"] == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"id": [1], "label": ["a"]}), "no 'path' or 'image' column"),
        (pd.DataFrame({"width": [1], "label": ["a"]}), "no 'path' column, only width, label"),
        (pd.DataFrame({"path": ["a.png"], "width": [3]}), "no label column among width"),
        (pd.DataFrame({"path": [], "label": []}), "holds no images"),
        (pd.DataFrame({"left": [SCENE], "right": [SCENE]}), "several image columns"),
        (MapDataset(lambda _: 1 / 0, 2), "Cannot read any item of MapDataset: ZeroDivisionError"),
        (Dataset(), "defines no __len__"),
    ],
)
def test_unusable_source_names_its_cause(source, message):
    with pytest.raises(HandfulError, match=message):
        collect_labelled_images(source, None)


@pytest.mark.parametrize("dataset_class", [MapDataset, StreamDataset])
def test_memory_does_not_grow_with_the_pixels(dataset_class, monkeypatch):
    monkeypatch.setattr(adapters, "_MAX_SPOOLED_MEMORY_BYTES", 2**20)
    source = dataset_class(lambda index: (np.full((256, 256, 3), index, np.uint8), index % 2), 100)
    tracemalloc.start()
    try:
        data, images = collect_labelled_images(source, None), collect_images(source)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5 * 2**20  # Of 2 x 19 MB.
    assert (decode_image(data.images[70])[0, 0, 0], get_image_name(images[70], 0)) == (70, "image 70")


def test_items_are_fetched_by_one_thread_at_a_time():
    lock = threading.Lock()

    def get_item(_):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()
        return SCENE

    assert len(list(decode_images(collect_images(MapDataset(get_item, 8)), 400))) == 8


def test_cross_val_score_takes_a_frame(encoder_config, train_directory):
    frame = build_frame(train_directory).sample(frac=1, random_state=0)
    for arguments in ((frame, frame.label), (frame[["path"]], frame.label.factorize()[0]), (frame,)):
        assert cross_val_score(Classifier(**encoder_config), *arguments, cv=2).tolist() == [1, 1]


def test_open_dataset_sees_changed_pixels():
    source = TensorDataset(
        torch.rand(4, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(4) % 2
    )
    digest = open_dataset(source, photo_size=8).digest
    source.tensors[0][0] = 0
    assert open_dataset(source, photo_size=8).digest != digest


def test_type_checks_import_no_library():
    program = (
        "import sys; from handful.data.in_memory import collect_labelled_images as collect;"
        "collect(['a.png'], ['a']); assert not {'pandas', 'datasets', 'torch'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels, write_image_dataset, write_parquet

from handful._utils.formatting import escape_formula, unescape_formula
from handful.data.decoding import decode_image
from handful.data.sources import find_images, read_labelled_images
from handful.errors import HandfulError, HandfulWarning


def test_system_entries_are_neither_classes_nor_images(tmp_path):
    files, labels = list_files_and_labels(write_image_dataset(tmp_path, {"a": 2, "b": 2}))
    system_entries = [
        ".DS_Store",
        "a/._x.jpg",
        "a/Thumbs.db",
        "__MACOSX/a/x.jpg",
        "b/.ipynb_checkpoints/x.png",
        "notes.txt",
    ]
    for name in [*system_entries, "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    data = read_labelled_images(tmp_path)
    assert (data.images, data.labels) == (files, labels)
    with pytest.warns(HandfulWarning, match="2 file"):
        assert find_images([tmp_path]) == files


def test_subdirectories_belong_to_their_class(tmp_path):
    write_image_dataset(tmp_path, {"a/monday": 1, "a/tuesday/am": 1, "b": 1})
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    assert read_labelled_images(tmp_path).labels == ["a", "a", "b"]


def test_split_directory_gives_its_training_split(tmp_path):
    data = read_labelled_images(
        write_image_dataset(tmp_path, {"train/a": 1, "train/b": 1, "test/a": 2, "test/b": 2})
    )
    assert data.labels == ["a", "b"]
    assert "train" in data.notes[0]


def test_class_named_train_is_not_parsed_as_split(tmp_path):
    assert read_labelled_images(write_image_dataset(tmp_path, {"train": 1, "bus": 1})).labels == [
        "bus",
        "train",
    ]


@pytest.mark.parametrize(
    ("counts", "message"), [({"a": 1, "empty_class": 0}, "empty_class"), ({}, "no images")]
)
def test_invalid_directory_is_reported_with_its_cause(tmp_path, counts, message):
    with pytest.raises(HandfulError, match=message):
        read_labelled_images(write_image_dataset(tmp_path, counts))


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/1.png,007\nx/2.png,NA\n",
        "\ufeffPATH;Label\r\nx/1.png;007\r\n;\r\n\r\nx/2.png;NA\r\n",
        "label\tfilename\n007\tx/1.png\nNA\tx\\2.png",
        'My photos\n\nid, Image Path, Class\n1, "x/1.png", 007\n2, x/2.png , NA\n',
        "sep=;\npath;label\nx/1.png;007\nx/2.png;NA\n",
        "x/1.png,007\nx/2.png,NA\n",
    ],
)
def test_csv_dialects_give_the_same_rows(tmp_path, text):
    (file := tmp_path / "list.csv").write_bytes(text.encode())
    data = read_labelled_images(file)
    assert data.images == [tmp_path / "x/1.png", tmp_path / "x/2.png"]
    assert data.labels == ["007", "NA"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"path,label\n", "no images"),
        (b"path,label\na.png,\n", "line 2.*no label"),
        (b"path,label\na.png,cat, black\n", "line 2.*more cells"),
        (b"path,size\na.png,3\n", "no label column"),
        (b"path,label,label\na.png,x,y\n", "two columns"),
        ("path,label\na.png,café\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_list_is_reported_with_its_cause(tmp_path, contents, message):
    (file := tmp_path / "list.csv").write_bytes(contents)
    with pytest.raises(HandfulError, match=message):
        read_labelled_images(file)


def test_special_spaces_do_not_split_a_class(tmp_path):
    (file := tmp_path / "list.csv").write_text("path,label\na.png,red fox\nb.png,red\xa0fox\u200b\n", "utf-8")
    assert read_labelled_images(file).labels == ["red fox", "red fox"]


@given(st.text("'=+-@ \ta1."))
def test_escaped_cell_is_no_formula_and_round_trips(text):
    cell = escape_formula(text)
    assert not cell.lstrip(" ").startswith(("=", "@", "\t"))
    assert unescape_formula(cell) == text


def test_parquet_takes_class_names_from_its_metadata(tmp_path, train_directory):
    files, labels = list_files_and_labels(train_directory)
    names = ["red", "green", "blue"]
    write_parquet(tmp_path / "train-0.parquet", files, [names.index(label) for label in labels], names)
    write_parquet(tmp_path / "test-0.parquet", files[:1], [-1], names)
    data = read_labelled_images(tmp_path)
    assert data.labels == labels
    assert all(
        np.array_equal(decode_image(image), decode_image(file))
        for image, file in zip(data.images, files, strict=True)
    )
    with pytest.raises(HandfulError, match=r"row 0.*no label"):
        read_labelled_images(tmp_path / "test-0.parquet")
    assert len(find_images([tmp_path / "test-0.parquet"])) == 1


def test_damaged_parquet_file_is_reported(tmp_path):
    (file := tmp_path / "a.parquet").write_text("no")
    with pytest.raises(HandfulError, match=r"a\.parquet is not a readable"):
        read_labelled_images(file)

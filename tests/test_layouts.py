"""Directories and label lists as other tools write them."""

import json
import os
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels, write_image_dataset, write_parquet

from handful import Classifier, HandfulError, HandfulWarning, load
from handful.data import label_lists
from handful.data.sources import find_images, read_labelled_images
from handful.data.splits import parse_split
from handful.datasets.opening import open_dataset


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")
    return root


def read_pairs(root, name=".", **options):
    data = read_labelled_images(root / name, **options)
    paths = [path.relative_to(root).as_posix() for path in data.images]
    return list(zip(paths, data.labels, strict=True))


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("Training", "valid"),
        ("Training Images", "Testing Images"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "ValData"),
        ("data/TRAIN", "data/TEST"),
        ("trainset", "validation-2"),
    ],
)
def test_split_directories_are_never_classes(tmp_path, train_name, test_name):
    create_files(tmp_path, *(f"{split}/{label}/1.jpg" for split in (train_name, test_name) for label in "ab"))
    for held_out, split in ((False, train_name), (True, test_name)):
        assert read_pairs(tmp_path, held_out=held_out) == [
            (f"{split}/{label}/1.jpg", label) for label in "ab"
        ]
    assert any("already split" in note for note in read_labelled_images(tmp_path).notes)


@pytest.mark.parametrize(
    "names",
    [("bus", "steam train"), ("invalid", "valid"), ("car", "test tube", "train"), ("contest", "strain")],
)
def test_classes_that_resemble_split_names_stay_classes(tmp_path, names):
    assert read_labelled_images(create_files(tmp_path, *(f"{name}/1.jpg" for name in names))).labels == list(
        names
    )


@given(
    st.sampled_from(["train", "val", "test"]),
    st.sampled_from("-_ .0"),
    st.sampled_from([str.upper, str.title, str]),
)
def test_split_keyword_is_found_between_any_separators(keyword, separator, change_case):
    assert parse_split(change_case(separator.join(["beans", keyword, "v"]))) == keyword


def test_unlabelled_test_split_is_reported_or_replaced_by_validation(tmp_path):
    create_files(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "test/1.jpg", "extra/1.jpg")
    (tmp_path / "test/sample_submission.csv").write_text("image,label\n1.jpg,a\n")
    assert "extra" in read_labelled_images(tmp_path).notes[1]
    with pytest.raises(HandfulError, match="test holds images but no classes"):
        read_labelled_images(tmp_path, held_out=True)
    (create_files(tmp_path, "val/a/2.jpg") / "val/b").mkdir()
    assert read_pairs(tmp_path, held_out=True) == [("val/a/2.jpg", "a")]
    assert "with no images" in " ".join(read_labelled_images(tmp_path, held_out=True).notes)


def test_single_directory_is_a_wrapper_unless_it_is_a_new_class(tmp_path):
    create_files(tmp_path, "photos/a/1.jpg", "photos/b/1.jpg")
    assert (
        read_labelled_images(tmp_path).labels
        == read_labelled_images(tmp_path, known_classes="ax").labels
        == ["a", "b"]
    )
    assert read_labelled_images(tmp_path, known_classes="xy").labels == ["photos", "photos"]


def test_class_disjoint_splits_are_recognized_under_other_names(tmp_path):
    write_image_dataset(tmp_path, {"Training/a": 1, "Training/b": 1, "valid/c": 1, "Testing/d": 1})
    classes = [
        open_dataset(tmp_path, split=split, photo_size=8).classes for split in ("train", "val", "test")
    ]
    assert classes == [["a", "b"], ["c"], ["d"]]


LISTS = {
    "split column": "split,path,label\ntrain,img/01.jpg,a\nTest,img/03.jpg,a\n,img/02.jpg,b\n",
    "split without header": "TRAIN,img/01.jpg,a\nTEST,img/03.jpg,a\nUNASSIGNED,img/02.jpg,b\n",
    "is_valid": "path,label,is_valid\nimg/01.jpg,a,False\nimg/03.jpg,a,True\nimg/02.jpg,b,False\n",
    "one-hot": "filename, a, b\nimg/01.jpg, 1, 0\nimg/02.jpg, 0, 1\nimg/03.jpg, 0, 0\n",
    "one-hot floats": "image;a;b\n01;1,0;0,0\n02;0,0;1,0\n",
    "one-hot with notes": "image,a,b,notes\n01,1,0,sharp\n02,0,1,\n",
    "identifier": "id,label\n01,a\n02,b\n",
    "identifier without zeros": "id;label\r\n1;a\r\n2;b\r\n",
    "no extension": "image,label\nimg/01,a\nimg/02,b\n",
    "bare names": "image,labels\n01.jpg,a\n02.JPG,b\n",
    "other machine": "path,label\nC:\\Users\\x\\img\\01.jpg,a\n/home/x/img/02.jpg,b\n",
    "Label Studio": "annotation_id,annotator,kind,id,image,lead_time\n0,1,a,0,/data/upload/img/01.jpg,1\n"
    '1,1,"{""choices"": [""b""]}",1,/data/local-files/?d=img%2F02.jpg,1\n',
    "lists of one": 'Image Name,Classes\nimg/01.jpg,"[""a""]"\nimg/02.jpg,[\'b\']\nimg/03.jpg,[]\n',
    "blank cells": "path,label\nimg/03.jpg,\nimg/01.jpg,a\n,a\nimg/02.jpg,b\n",
}


@pytest.mark.parametrize("text", LISTS.values(), ids=LISTS)
def test_exported_list_gives_the_labelled_training_images(tmp_path, text):
    (create_files(tmp_path, "img/01.jpg", "img/02.jpg", "img/03.jpg") / "list.csv").write_text(text)
    assert (
        read_pairs(tmp_path, "list.csv") == read_pairs(tmp_path) == [("img/01.jpg", "a"), ("img/02.jpg", "b")]
    )
    assert "Left out 1 image(s)" in read_labelled_images(tmp_path).notes[-1]


def test_split_column_gives_test_rows_to_reports_and_all_rows_to_predict(tmp_path):
    (create_files(tmp_path, "img/03.jpg") / "list.csv").write_text(LISTS["split column"])
    assert read_pairs(tmp_path, "list.csv", held_out=True) == [("img/03.jpg", "a")]
    assert len(find_images([tmp_path / "list.csv"])) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,labels\n1.jpg,a\n2.jpg,a rust\n", "line 3.*several labels"),
        ("image,label\n1.jpg,a\n2.jpg,a|rust\n", "line 3.*several labels"),
        ("image,label\n1.jpg,\"['a', 'b']\"\n", "line 2: several labels"),
        ("image,label\n1.jpg,['a' 'b']\n", "line 2: several labels"),
        ("image,label,split\n1.jpg,a,learn\n2.jpg,a,test\n", "line 2.*'learn'"),
        ("image,a,b\n1.jpg,1,1\n", "line 2: several labels"),
        ("image,label,split\n1.jpg,a,train\n2.jpg,a,test\n3.jpg,a,tset\n", "line 4.*'tset'"),
    ],
)
def test_ambiguous_labels_name_their_line(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(HandfulError, match=message):
        read_labelled_images(tmp_path / "list.csv")


def test_class_name_may_contain_another(tmp_path):
    (tmp_path / "list.csv").write_text(
        'path,label\n1.jpg,tiger\n2.jpg,tiger shark\n3.jpg,"tench, Tinca tinca"\n'
    )
    assert read_labelled_images(tmp_path / "list.csv").labels == [
        "tiger",
        "tiger shark",
        "tench, Tinca tinca",
    ]


def test_duplicate_file_names_are_resolved_by_split_or_refused(tmp_path):
    create_files(
        tmp_path, "train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg", "test_images/3.jpg"
    )
    for name in ("train.csv", "list.csv"):
        (tmp_path / name).write_text("id,label\n1,a\n2,b\n3,b\n")
    # The third is missing from train_images, and must not come from the test images.
    assert read_pairs(tmp_path, "train.csv") == [
        ("train_images/1.jpg", "a"),
        ("train_images/2.jpg", "b"),
        ("3", "b"),
    ]
    with pytest.raises(HandfulError, match=r"may be .*test_images.* or .*train_images"):
        read_labelled_images(tmp_path / "list.csv")


def test_search_by_name_never_substitutes_another_image(tmp_path):
    create_files(tmp_path, "data/a/1.jpg", "data/a/2.jpg", "data/b/1.jpg", "data/b/3.jpg", "data/b/4.jpg")
    (tmp_path / "list.csv").write_text("path,label\na/1.jpg,a\na/2.jpg,a\na/3.jpg,a\n")
    assert [path for path, _ in read_pairs(tmp_path, "list.csv")] == [
        "data/a/1.jpg",
        "data/a/2.jpg",
        "a/3.jpg",
    ]
    (tmp_path / "list.csv").write_text("path,label\n1.jpg,a\n1.jpg,b\n3.jpg,b\n4.jpg,b\n")
    with pytest.raises(HandfulError, match="may be"):
        read_labelled_images(tmp_path / "list.csv")


def test_list_beside_a_flat_split_directory_labels_it(tmp_path):
    create_files(tmp_path, "train_images/1.jpg", "train_masks/1.png", "test_images/2.jpg")
    (tmp_path / "train.csv").write_text("image,label\n1.jpg,a\n")
    assert read_pairs(tmp_path) == [("train_images/1.jpg", "a")]
    with pytest.raises(HandfulError, match="test_images holds images but no classes"):
        read_labelled_images(tmp_path, held_out=True)
    (tmp_path / "Test.csv").write_text("image,label\n2.jpg,b\n")
    assert read_pairs(tmp_path, held_out=True) == [("test_images/2.jpg", "b")]


def test_missing_images_are_reported_with_the_searched_directory(tmp_path):
    (tmp_path / "list.csv").write_text("path,label\n1.jpg,a\n2.jpg,b\n")
    assert f"sought in {tmp_path}" in read_labelled_images(tmp_path / "list.csv").notes[0]


def test_list_in_a_directory_is_used_or_noted(tmp_path):
    create_files(tmp_path, "train/x/1.jpg", "train/y/2.jpg")
    (tmp_path / "train/other.csv").write_text("path,label\nx/1.jpg,a\ny/2.jpg,b\n")
    data = read_labelled_images(tmp_path)
    assert (data.labels, "other.csv is not used" in data.notes[1]) == (["x", "y"], True)
    rows = [{"file_name": "x/1.jpg", "label": 0}, {"file_name": "y/2.jpg", "label": "b"}]
    (tmp_path / "train/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_labelled_images(tmp_path).labels == ["0", "b"]


def test_roboflow_classes_may_have_the_names_of_columns(tmp_path):
    create_files(tmp_path, "train/1.jpg", "train/2.jpg", "train/3.jpg", "valid/4.jpg")
    text = "filename, Unlabeled, label, group\n1.jpg, 0, 1, 0\n2.jpg, 0, 0, 1\n3.jpg, 1, 0, 0\n"
    (tmp_path / "train/_classes.csv").write_text(text)
    assert read_labelled_images(tmp_path).labels == ["label", "group"]


def test_archive_is_reported_as_an_archive(tmp_path):
    zipfile.ZipFile(tmp_path / "export.zip", "w").close()
    for read in (read_labelled_images, lambda path: find_images([path])):
        with pytest.raises(HandfulError, match="unzip"):
            read(tmp_path / "export.zip")


@pytest.mark.parametrize(
    "pattern", ["partial-{}/0000.parquet", "beans-{}.parquet", "data/{}-00000-of-00001.parquet"]
)
def test_parquet_splits_are_read_separately(tmp_path, train_directory, pattern):
    files, _ = list_files_and_labels(train_directory)
    for split, labels in (("train", [0, 1, -1]), ("validation", [1]), ("test", [-1, -1])):
        path = create_files(tmp_path, pattern.format(split), "preview.png") / pattern.format(split)
        write_parquet(path, files[: len(labels)], labels, ["a", "b"])
    data = read_labelled_images(tmp_path)
    assert data.labels == ["a", "b"]
    assert all(word in " ".join(data.notes) for word in ("'train'", "no label", "preview.png"))
    assert read_labelled_images(tmp_path, held_out=True).labels == ["b"]
    assert len(find_images([tmp_path])) == 1 + 6


def test_unread_entries_get_a_note(tmp_path):
    create_files(
        tmp_path, "a/1.jpg", "b/1.jpg", "a/scan", ".22/1.jpg", ".git/HEAD", "a/.ipynb_checkpoints/1.jpg"
    )
    (tmp_path / "c").symlink_to(tmp_path / "missing")
    with pytest.warns(HandfulWarning) as records:
        assert len(find_images([tmp_path])) == 2
    for notes in (read_labelled_images(tmp_path).notes, [str(record.message) for record in records]):
        assert sorted(Path(note[:-1]).name for note in notes) == [".22", "c", "scan"]


def test_each_directory_is_listed_and_each_list_is_parsed_once(tmp_path, monkeypatch):
    (
        create_files(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "test/a/1.jpg") / "train/metadata.csv"
    ).write_text("path,label\na/1.jpg,x\nb/1.jpg,y\n")
    monkeypatch.setattr(os, "scandir", scandir := Mock(wraps=os.scandir))
    monkeypatch.setattr(label_lists, "read_csv_table", read_table := Mock(wraps=label_lists.read_csv_table))
    assert read_labelled_images(tmp_path).labels == ["x", "y"]
    assert (scandir.call_count, read_table.call_count) == (6, 1)


def test_wildcards_are_expanded_without_a_shell(tmp_path):
    create_files(tmp_path, "[1]/a.jpg", "[1]/b.jpg", "1/c.jpg")
    assert find_images([tmp_path / "[1]/*.jpg"]) == [tmp_path / "[1]/a.jpg", tmp_path / "[1]/b.jpg"]


def test_empty_path_is_an_error_row(cli, model_file, test_directory, tmp_path):
    (tmp_path / "list.csv").write_text(f"image,label\n,red\n{test_directory}/red/1-0.png,red\n")
    result = cli("predict", model_file, tmp_path / "list.csv", "--format", "jsonl")
    first, second = map(json.loads, result.stdout.splitlines())
    assert (result.status, first["error"], second["label"]) == (1, "the path is empty", "red")


def test_corrected_predictions_are_added_from_another_directory(cli, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = list_files_and_labels(write_image_dataset(Path("new"), {"red": 3}, seed=5))[0]
    write_parquet(Path("more.parquet"), [files[2]], [0], ["x"])
    rows = cli("predict", model_file, *files[:2], "more.parquet", "missing.png", "--format", "csv").stdout
    (create_files(tmp_path, "results/a.txt") / "results/out.csv").write_text(rows.replace(",red,", ",pink,"))
    monkeypatch.chdir("results")
    assert cli("add", model_file, "out.csv").status == 0
    assert load(model_file).summary_.counts["pink"] == 3


def test_unreadable_images_can_be_skipped(cli, encoder_config, encoder_options, tmp_path):
    create_files(data := write_image_dataset(tmp_path / "data", {"red": 2, "blue": 2}), "red/bad.jpg")
    command = ["fit", data, "-o", tmp_path / "m", *encoder_options]
    assert "--skip-unreadable" in cli(*command).stderr
    result = cli(*command, "--skip-unreadable")
    assert (result.status, "bad.jpg" in result.stderr) == (0, True)
    with pytest.warns(HandfulWarning, match=r"bad\.jpg"):
        assert Classifier(**encoder_config).fit(data, skip_unreadable=True).summary_.counts == {
            "blue": 2,
            "red": 2,
        }

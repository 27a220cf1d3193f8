"""Arguments, threads and global state, in calls from Python programs."""

import io
import json
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import torch
from image_generation import list_files_and_labels, write_image_dataset
from PIL import Image

from handful import Classifier, HandfulError, HandfulWarning, UnreadableImageError, heat_map, load
from handful._utils import tensor_file
from handful._utils.torch_state import lock_device
from handful.data.decoding import decode_image


@pytest.fixture
def model(model_file):
    return load(model_file)


def test_single_image_in_any_form_gives_one_prediction(model, test_directory):
    path = test_directory / "red/1-0.png"
    tensor = torch.from_numpy(decode_image(path)).permute(2, 0, 1)
    with path.open("rb") as stream:
        forms = [
            tensor,
            tensor.numpy(),
            (tensor / 255).bfloat16(),
            path.read_bytes(),
            stream,
            io.BytesIO(path.read_bytes()),
        ]
        assert [model.predict(form).tolist() for form in forms] == [["red"]] * len(forms)
        assert model.predict(X=forms).tolist() == ["red"] * len(forms)
    assert [len(model.predict(frames)) for frames in (tensor[0], tensor[:1], tensor[[0] * 5])] == [1, 1, 5]
    with pytest.raises(HandfulError, match="RGBA image or four grey frames"):
        model.predict(tensor[[0] * 4])


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_generator_that_refills_one_buffer_gives_each_frame(model, encoder_config, test_directory, wrap):
    paths, labels = list_files_and_labels(test_directory)

    def generate_frames():
        buffer = np.empty((40, 40, 3), np.uint8)
        for path in paths:
            buffer[:] = decode_image(path)
            yield wrap(buffer)

    assert model.predict(generate_frames()).tolist() == labels
    assert Classifier(**encoder_config).fit(generate_frames(), labels).score(paths, labels) == 1


def test_generator_may_close_each_image(model, test_directory):
    paths, labels = list_files_and_labels(test_directory)

    def open_images():
        for path in paths:
            with Image.open(path) as image:
                yield image

    assert [(result.path, result.label) for result in model.stream(open_images())] == list(
        zip(map(str, paths), labels, strict=True)
    )


def test_stream_has_bounded_lookahead_on_an_infinite_generator(model, test_directory):
    frame, consumed_indices = decode_image(test_directory / "red/1-0.png"), []
    expected = model.predict_proba(frame)[0].tolist()
    results = model.stream(consumed_indices.append(index) or frame for index in count())
    for index, result in zip(range(50), results, strict=False):
        assert consumed_indices[-1] - index <= 32
        assert result.probabilities.tolist() == expected
    results.close()


def test_workers_stop_before_an_error_propagates(model, test_directory):
    paths, threads = list_files_and_labels(test_directory)[0], set(threading.enumerate())
    with pytest.raises(UnreadableImageError) as error_info:
        model.predict(["missing.png", *paths * 50])
    assert (error_info.value.name, set(threading.enumerate()) - threads) == ("missing.png", set())


def test_labels_pair_with_images_by_index_or_path(encoder_config, train_directory):
    paths, labels = list_files_and_labels(train_directory)
    mapping = {str(path): label for path, label in reversed(list(zip(paths, labels, strict=True)))}
    for arguments in (
        {"X": paths, "y": labels},
        {"images": set(paths), "labels": mapping},
        {"images": mapping},
    ):
        assert Classifier(**encoder_config).fit(**arguments).score(X=paths, y=labels) == 1
    with pytest.raises(HandfulError, match="images is a set"):
        Classifier(**encoder_config).fit(set(paths), labels)
    with pytest.raises(HandfulError, match=r"lacks other\.png"):
        Classifier(**encoder_config).fit([*paths, "other.png"], mapping)


class Float64Default:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *_):
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        assert dtype == torch.float64


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad, Float64Default]
)
def test_caller_torch_context_changes_nothing(
    model, encoder_config, train_directory, test_directory, tmp_path, context
):
    expected = model.predict_proba(test_directory)
    with context():
        Classifier(**encoder_config).fit(train_directory).save(tmp_path / "refitted_model")
        refitted_model = load(tmp_path / "refitted_model")
        actual = refitted_model.predict_proba(test_directory)
        assert heat_map(refitted_model.add(test_directory), test_directory / "red/1-0.png").label == "red"
    np.testing.assert_array_equal(actual, expected)


def test_concurrent_additions_are_all_applied(model, tmp_path):
    write_image_dataset(tmp_path, dict.fromkeys("abcd", 1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: model.add(tmp_path / name / "0-0.png", name), "abcd"))
    assert set("abcd") < set(model.classes_)


def test_known_image_moves_to_its_new_class(cli, model, model_file, train_directory):
    with pytest.warns(HandfulWarning, match=r"Moved 0-0\.png from 'red' to 'blue'"):
        model.add(train_directory / "red/0-0.png", "blue")
    assert model.summary_.counts == {"blue": 6, "green": 5, "red": 4}
    result = cli("add", model_file, train_directory / "red", "--label", "pink")
    assert ("'red' has no example left" in result.stderr, "already has" in result.stderr) == (True, False)
    with pytest.raises(HandfulError, match="at least two classes"):
        model.add(list_files_and_labels(train_directory)[0], "all")


@pytest.mark.parametrize(
    "change",
    [{"size": 0}, {"size": 100_000}, {"size": 32.5}, {"std": [0, 1, 1]}, {"mean": [float("nan")] * 3}],
    ids=json.dumps,
)
def test_invalid_header_is_reported_as_damage(model_file, change):
    file = tensor_file.deserialize_tensor_file(model_file.read_bytes())
    file.header["encoder"] |= change
    groups = {name: file.get_group(name) for name in ("encoder", "examples", "decision", "calibration")}
    model_file.write_bytes(tensor_file.serialize_tensor_file(file.header, groups, file.version))
    with pytest.raises(HandfulError, match=f"damaged.*{next(iter(change))}"):
        load(model_file)


def test_calls_leave_global_state_unchanged(encoder_config, train_directory, model_file):
    def get_state():
        return (
            list(warnings.filters),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )

    expected = get_state()
    Classifier(**encoder_config).fit(train_directory).predict(train_directory)
    heat_map(load(model_file), train_directory / "red/0-0.png")
    assert get_state() == expected


def test_pickle_holds_no_path(encoder_config, train_directory, model, tmp_path_factory):
    for original in (Classifier(**encoder_config).fit(train_directory), model):
        content = pickle.dumps(original)
        assert str(tmp_path_factory.getbasetemp()).encode() not in content
        restored = pickle.loads(content)
        np.testing.assert_array_equal(
            restored.predict_proba(train_directory), original.predict_proba(train_directory)
        )
        assert restored.fit(train_directory).score(train_directory) == 1


def test_accelerator_admits_one_thread_at_a_time():
    with lock_device(torch.device("mps")), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(lock_device(torch.device("mps")).acquire, blocking=False).result()

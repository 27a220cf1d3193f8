"""Files written by release 8105488, and the programs and commands of its manual, keep working.

These tests use only names that the manual of that release shows, so a refactoring must not need to edit
them. The scripts in `released/` document how the fixtures were generated.
"""

import ast
import contextlib
import json
import re
import shlex
import shutil
import tarfile
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from released.query_variants import build_query_variants

import handful
from handful.cli.main import run
from handful.encoders.files import load_encoder
from handful.evaluation.conditions import Perturbation
from handful.heads.registry import make_head
from handful.training.recipe_files import load_recipe

FIXTURE_DIRECTORY = Path(__file__).with_name("released")
MANUAL = json.loads((FIXTURE_DIRECTORY / "manual-8105488.json").read_text("utf-8"))
DOCUMENTED_NAMES = json.loads((FIXTURE_DIRECTORY / "names-8105488.json").read_text("utf-8"))
CLASSIFIER_NAMES = [*DOCUMENTED_NAMES["inductive_heads"], "gaussian", "mirrored", "robust", "finetuned"]
# Another CPU can round a pixel of an upscaled image to the adjacent 8-bit level.
PROBABILITY_TOLERANCE = 2e-3
MIN_LABEL_AGREEMENT = 0.97


@pytest.fixture(autouse=True)
def _use_float32_on_cpu(monkeypatch):
    monkeypatch.setenv("HANDFUL_DEVICE", "cpu")
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")


def run_cli(*arguments):
    """Return the exit status of a command."""
    with pytest.raises(SystemExit) as exit_request:
        run([str(argument) for argument in arguments])
    return exit_request.value.code


def extract_archive(name, output_directory):
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}-8105488.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory


def list_images(dataset_directory):
    return sorted(Path(dataset_directory).glob("*/*"))


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """The released files and their images. Tests must not modify them."""
    return extract_archive("models", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def expected_outputs(release_directory):
    return json.loads((release_directory / "expected.json").read_text("utf-8"))


def assert_predictions_match(results, expected):
    """Compare labels and `unknown` flags, except where the released values are within rounding of a tie."""
    probabilities = [result.probabilities for result in results]
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=PROBABILITY_TOLERANCE)
    for index, result in enumerate(results):
        second_probability, top_probability = sorted(expected["probabilities"][index])[-2:]
        assert result.confidence == pytest.approx(top_probability, abs=PROBABILITY_TOLERANCE)
        assert result.novelty == pytest.approx(expected["novelty"][index], abs=PROBABILITY_TOLERANCE)
        if top_probability - second_probability > 2 * PROBABILITY_TOLERANCE:
            assert result.label == expected["labels"][index]
        if abs(expected["novelty"][index]) > PROBABILITY_TOLERANCE:
            assert result.unknown == expected["unknown"][index]


def compute_embeddings(encoder_path, dataset_directory):
    images = np.stack([Image.open(path) for path in list_images(dataset_directory)])
    with torch.no_grad():
        return load_encoder(encoder_path)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).numpy()


def parse_class_counts(description):
    return {label: int(count) for label, count in re.findall(r"(\w+) \((\d+)\)", description.split("\n")[0])}


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
def test_released_classifier_gives_same_predictions(name, release_directory, expected_outputs, tmp_path):
    expected = expected_outputs["classifiers"][name]
    model = handful.load(release_directory / f"{name}.safetensors")
    model.save(tmp_path / "saved.safetensors")
    for loaded_model in (model, handful.load(tmp_path / "saved.safetensors")):
        assert loaded_model.classes_.tolist() == expected["classes"]
        assert_predictions_match(loaded_model.classify(list_images(release_directory / "queries")), expected)


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
def test_released_classifier_keeps_summary_values(name, release_directory, expected_outputs, tmp_path):
    """The wording may change. Counts, percentages, class names and file names may not."""
    value_pattern = re.compile(r"[\w-]+\.(?:png|jpg)|\d+(?:/\d+|%)?|amber|olive|slate")
    expected_values = set(value_pattern.findall(expected_outputs["classifiers"][name]["description"]))
    model = handful.load(release_directory / f"{name}.safetensors")
    model.save(tmp_path / "saved.safetensors")
    for loaded_model in (model, handful.load(tmp_path / "saved.safetensors")):
        assert expected_values <= set(value_pattern.findall(loaded_model.describe()))


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
def test_released_classifier_supports_add_remove_save_and_load(name, release_directory, tmp_path):
    query_paths = list_images(release_directory / "queries")
    new_paths = list_images(release_directory / "new-class")
    model = handful.load(release_directory / f"{name}.safetensors").add(new_paths, "violet")
    model.save(tmp_path / "extended.safetensors")
    reloaded = handful.load(tmp_path / "extended.safetensors")
    assert parse_class_counts(reloaded.describe()) == {"amber": 6, "olive": 6, "slate": 6, "violet": 3}
    assert reloaded.predict(new_paths).tolist() == ["violet"] * 3
    np.testing.assert_allclose(
        reloaded.predict_proba(query_paths), model.predict_proba(query_paths), atol=1e-5
    )
    assert reloaded.remove("olive").classes_.tolist() == ["amber", "slate", "violet"]


@pytest.mark.parametrize("name", ["hellinger", "gaussian", "robust"])
def test_released_examples_are_recognized_by_pixel_hash(name, release_directory, tmp_path):
    """The support set has upscaled and downscaled images. Renaming leaves only the hash to match them by."""
    support_paths = list_images(release_directory / "support")
    copies = [
        shutil.copy(path, tmp_path / f"{index}{path.suffix}") for index, path in enumerate(support_paths)
    ]
    model = handful.load(release_directory / f"{name}.safetensors")
    model.add(release_directory / "new-class").save(tmp_path / "extended.safetensors")
    for model_path in (release_directory / f"{name}.safetensors", tmp_path / "extended.safetensors"):
        model = handful.load(model_path)
        expected_counts = parse_class_counts(model.describe())
        model.add(copies, [path.parent.name for path in support_paths])
        assert parse_class_counts(model.describe()) == expected_counts
        assert expected_counts["amber"] == 6


@pytest.mark.parametrize("path", ["gaussian-encoder.safetensors", "interrupted-run/encoder.safetensors"])
def test_released_encoder_gives_same_embeddings(path, release_directory, expected_outputs):
    embeddings = compute_embeddings(release_directory / path, release_directory / "dataset/val")
    np.testing.assert_allclose(embeddings, expected_outputs["encoders"][path], atol=1e-4, rtol=1e-4)
    model = handful.Classifier(release_directory / path).fit(release_directory / "support")
    assert model.classes_.tolist() == ["amber", "olive", "slate"]


def test_released_onnx_file_gives_same_predictions(release_directory, expected_outputs):
    model = handful.load_onnx(release_directory / "prototype.onnx")
    results = model.classify(list_images(release_directory / "queries"))
    assert [[result.label, result.confidence, result.unknown] for result in results] == [
        [label, pytest.approx(confidence, abs=PROBABILITY_TOLERANCE), unknown]
        for label, confidence, unknown in expected_outputs["onnx"]
    ]


def test_released_checkpoint_resumes_to_same_result(
    release_directory, expected_outputs, tmp_path, monkeypatch
):
    expected = expected_outputs["resumed_run"]
    monkeypatch.chdir(tmp_path)
    for directory_name in ("dataset", "interrupted-run"):
        shutil.copytree(release_directory / directory_name, directory_name)
    shutil.copy(release_directory / "resumed.toml", tmp_path)

    # The release's check for catastrophic overfitting updated the batch-norm statistics. Replay that too.
    monkeypatch.setattr("handful.training.loop._preserve_state", contextlib.nullcontext)
    assert run_cli(*expected["arguments"]) == 0

    log_lines = Path("interrupted-run/log.jsonl").read_text("utf-8").splitlines()
    first_row, last_row = map(json.loads, log_lines)
    assert first_row == expected["log"][0]  # A restarted run would log another duration.
    for key in ("step", "classes", "rotation", "warp", "pgd_lead"):
        assert last_row[key] == pytest.approx(expected["log"][-1][key], rel=0.05), key
    # The release ran Muon in bfloat16, so the error is relative to the change over the remaining steps.
    # Muon in float32 gives 0.03, and dropping the optimiser state gives 0.5.
    embeddings = compute_embeddings("interrupted-run/encoder.safetensors", "dataset/val")
    initial_embeddings = expected_outputs["encoders"]["interrupted-run/encoder.safetensors"]
    expected_change = np.linalg.norm(np.subtract(expected["embeddings"], initial_embeddings))
    assert np.linalg.norm(embeddings - expected["embeddings"]) / expected_change < 0.15


def restore_published_weights(stripped_path, repository, omitted_keys, output_path):
    """Rebuild the released file. Its metadata is copied, so `load` verifies the original checksum."""
    weights_path = huggingface_hub.try_to_load_from_cache(repository, "model.safetensors")
    try:
        weights_path = weights_path or huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The client has no common type for network, proxy and disk failures.
        pytest.skip(f"Cannot download {repository}: {type(error).__name__}")
    published_weights = safetensors.torch.load_file(weights_path)
    tensors = safetensors.torch.load_file(stripped_path)
    tensors |= {f"encoder.{key}": published_weights[key] for key in omitted_keys}
    with safetensors.safe_open(stripped_path, "pt") as stripped_file:
        safetensors.torch.save_file(tensors, output_path, stripped_file.metadata())


def test_released_default_encoder_model_keeps_its_preprocessing(tmp_path):
    extract_archive("default-encoder", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text("utf-8"))
    model_path = tmp_path / "model.safetensors"
    restore_published_weights(
        tmp_path / "stripped.safetensors", expected["repository"], expected["omitted_keys"], model_path
    )
    model, label_matches, probability_errors = handful.load(model_path), [], {}
    for variant_name, images in build_query_variants(tmp_path / "queries").items():
        predictions, probabilities = expected["predictions"][variant_name], model.predict_proba(images)
        label_matches.extend(model.classes_[probabilities.argmax(1)] == predictions["labels"])
        probability_errors[variant_name] = np.abs(probabilities - predictions["probabilities"]).max(1).mean()
    assert np.mean(label_matches) >= MIN_LABEL_AGREEMENT
    # Sixty labels alone would miss a small change of the resampling filter or the denoiser.
    assert max(probability_errors.values()) < 0.01, probability_errors


def get_code_blocks(page_path, language):
    return [
        "\n".join(block["lines"]) for block in MANUAL["pages"][page_path] if block["language"] == language
    ]


def list_pages(language):
    return [page_path for page_path in MANUAL["pages"] if get_code_blocks(page_path, language)]


def parse_handful_commands(script):
    """Yield the arguments after `handful` in each command of a shell script."""
    for line in re.split(r"\n|&&", script.replace("\\\n", " ")):
        words = [word.removeprefix(".venv/bin/") for word in shlex.split(line, comments=True)]
        if "handful" in words:
            yield words[words.index("handful") + 1 :]


def write_manual_inputs(release_directory):
    """Write the files that the manual's programs read into the working directory."""
    for released_label, label in {"amber": "scratch", "olive": "dent", "slate": "stain"}.items():
        shutil.copytree(release_directory / "support" / released_label, f"photos/{label}")
        shutil.copytree(release_directory / "queries" / released_label, f"other-photos/{label}")
    Path("new").mkdir()
    image_paths = list_images(release_directory / "new-class")
    for index, name in enumerate(["new/a.jpg", "new/b.jpg", "photo.jpg", "rust1.jpg", "rust2.jpg"]):
        Image.open(image_paths[index % len(image_paths)]).save(name)
    shutil.copy(release_directory / "hellinger.safetensors", "model.safetensors")
    Path("runs/baseline").mkdir(parents=True)
    shutil.copy(release_directory / "interrupted-run/encoder.safetensors", "runs/baseline")


@pytest.fixture(scope="module")
def partial_cifar_directory(tmp_path_factory):
    """Five classes of each CIFAR-FS split, with enough images for five shots and 15 queries."""
    root, generator = tmp_path_factory.mktemp("cifar"), np.random.default_rng(0)
    for class_name in DOCUMENTED_NAMES["cifar_fs_classes"]:
        (root / class_name).mkdir()
        for index, pixels in enumerate(generator.integers(0, 256, (20, 32, 32, 3), np.uint8)):
            Image.fromarray(pixels).save(root / class_name / f"{index}.png")
    return root


def execute_program(source, file_name, namespace, encoder_path):
    """Execute `source` unchanged, but give three imported callables defaults that keep the work small."""
    wrappers = {
        "Classifier": lambda original: partial(original, encoder=encoder_path),
        "Evaluator": lambda original: partial(original, episodes=4),
        "open_dataset": lambda original: (
            lambda data, root="DIR", split="test": original(data, root, split, partial=True)
        ),
    }
    for statement in ast.parse(source, file_name).body:
        exec(compile(ast.Module([statement], []), file_name, "exec"), namespace)
        for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
            if alias.name in wrappers:
                namespace[alias.name] = wrappers[alias.name](namespace[alias.name])


@pytest.mark.parametrize("page_path", list_pages("python"))
def test_manual_programs_run(page_path, release_directory, partial_cifar_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_manual_inputs(release_directory)
    Path("DIR").symlink_to(partial_cifar_directory)
    if page_path == "docs/export.md":  # Its program reads the output of its shell command.
        assert run_cli("export", "model.safetensors", "-o", "model.onnx") == 0
    namespace = {}
    for source in get_code_blocks(page_path, "python"):
        execute_program(source, page_path, namespace, release_directory / "hellinger.safetensors")


@pytest.mark.parametrize("page_path", list_pages("toml"))
def test_manual_recipe_files_load(page_path, tmp_path):
    for source in get_code_blocks(page_path, "toml"):
        (tmp_path / "recipe.toml").write_text(source, "utf-8")
        load_recipe(tmp_path / "recipe.toml")


@pytest.mark.parametrize("page_path", list_pages("sh"))
def test_manual_shell_commands_parse(page_path):
    """The parser rejects an unknown command or option before it acts on `--help`."""
    for script in get_code_blocks(page_path, "sh"):
        for arguments in parse_handful_commands(script):
            assert run_cli(*arguments, "--help") == 0, arguments


@pytest.mark.parametrize("command", MANUAL["commands"])
def test_documented_options_parse(command):
    for usage in MANUAL["commands"][command]:
        for option in re.findall(r"(?<!\S)-[\w-]+", usage):
            # A flag rejects `=1`, and an option that takes a value would consume `--help`.
            argument = option if option in DOCUMENTED_NAMES["flags"] else f"{option}=1"
            assert run_cli(command, argument, "--help") == 0, option
    assert run_cli(command, "--undocumented-option", "--help") == 2


def test_documented_recipe_names_and_keys_load():
    for recipe_name in DOCUMENTED_NAMES["recipes"]:
        load_recipe(recipe_name)
    for override in DOCUMENTED_NAMES["recipe_overrides"]:
        load_recipe("supervised", shlex.split(override))


def test_documented_head_and_perturbation_names_are_accepted():
    for head_name in DOCUMENTED_NAMES["inductive_heads"] + DOCUMENTED_NAMES["transductive_heads"]:
        assert make_head(head_name).name == head_name
    for kind in DOCUMENTED_NAMES["perturbations"]:
        Perturbation(kind, 0.1, steps=2)


def test_documented_losses_train_from_released_encoder(release_directory, tmp_path, monkeypatch):
    """Loss names are resolved only when training starts."""
    monkeypatch.chdir(release_directory)
    overrides = [
        "network.start=gaussian-encoder.safetensors",
        "network.size=16",
        "validation.count=0",
        *(f"stages.episodes.{setting}" for setting in ("shot=2", "queries=2", "turned=0.5")),
        *(f"stages.episodes.losses.{loss_name}=1" for loss_name in DOCUMENTED_NAMES["losses"]),
    ]
    options = [f"--set={override}" for override in overrides]
    assert run_cli("train", "hela-vfa", "--data", "dataset", "-o", tmp_path, "--steps", 1, *options) == 0
    log_row = json.loads((tmp_path / "log.jsonl").read_text("utf-8"))
    assert set(DOCUMENTED_NAMES["losses"]) <= set(log_row)


def test_documented_table_names_are_accepted(tmp_path, capsys):
    """A known table gets as far as opening its data. `anrot-12` reads none, and so runs in full."""
    root_options = [f"{option}={tmp_path / 'missing-root'}" for option in ("--root", "--test-root")]
    for table_name in DOCUMENTED_NAMES["tables"]:
        status, stderr = (
            run_cli("reproduce", table_name, "-o", tmp_path, *root_options),
            capsys.readouterr().err,
        )
        if table_name == "anrot-12":
            assert status == 0, stderr
        else:
            assert (status, "missing-root" in stderr) == (2, True), (table_name, stderr)

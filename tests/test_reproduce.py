import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_generation import write_image_dataset
from PIL import Image
from scipy import linalg

from handful.encoders.factory import create_encoder
from handful.encoders.files import save_encoder
from handful.evaluation import fid
from handful.evaluation.evaluator import Evaluator
from handful.reproduction import anrot
from handful.reproduction.registry import TABLES
from handful.reproduction.study import PUBLISHED
from handful.training.loop import Trainer

SMALL_OVERRIDES = ["network.size=16", "network.backbone=conv4", "validation.count=0"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("many"), {f"c{n:02}": 20 for n in range(28)}, size=16)


@pytest.fixture
def reproduce(cli, data_directory, tmp_path):
    def run_reproduce(name, *options, overrides=SMALL_OVERRIDES):
        set_options = [part for override in overrides for part in ("--set", override)]
        cli_result = cli(
            "reproduce",
            name,
            "--data",
            data_directory,
            "-o",
            tmp_path,
            "--episodes",
            2,
            *set_options,
            *options,
        )
        assert (cli_result.status, cli_result.stderr) == (0, "")
        assert cli_result.stdout == (tmp_path / f"{name}.md").read_text("utf-8")
        return json.loads((tmp_path / f"{name}.json").read_text())

    return run_reproduce


def test_table_matches_evaluate_and_lists_published_values(cli, reproduce, data_directory, tmp_path):
    table = reproduce("anrot-3", "--steps", 3)
    row = table["rows"][2]
    assert (row["Recipe"], row["1-shot: paper"], row["5-shot: paper"]) == ("anrot-paper", 51.2, 69.6)
    assert row["Budget"].startswith("3 steps")
    assert "fc100, 80,000 episodes" in table["notes"][1]
    (encoder,) = tmp_path.glob("runs/*/anrot-paper-3-steps/encoder.safetensors")
    result = json.loads(cli("evaluate", encoder, "--data", data_directory, "--episodes", 2, "--json").stdout)
    assert row["1-shot"] == {"accuracy": result["accuracy"], "ci95": result["ci95"]}


def test_rerun_repeats_no_training_or_evaluation(reproduce, monkeypatch):
    first = reproduce("anrot-6", "--minutes", 0.002)
    assert [row["Queries"] for row in first["rows"][:3]] == ["clean", "pgd 8/255", "fgsm 0.05"]
    assert (first["rows"][3]["Robust training: paper"], first["rows"][3]["Without: paper"]) == (78.0, 50.5)
    monkeypatch.setattr(Trainer, "run_step", None)
    monkeypatch.setattr(Evaluator, "run", None)
    assert reproduce("anrot-6", "--minutes", 0.002) == first


def test_ablations_differ_as_named_and_take_equal_steps(reproduce, tmp_path):
    rows = reproduce("anrot-10", "--minutes", 0.006)["rows"]
    assert len({row["Budget"].split()[0] for row in rows}) == 1
    assert [row["1-shot: paper"] for row in rows] == [79.2, 75.4, 74.7, 72.4, 70.5, 68.6]
    combinations = set()
    for run in tmp_path.glob("runs/*/*"):
        log_row = json.loads((run / "log.jsonl").read_text().splitlines()[-1])
        has_attention = b"positions.weight" in (run / "encoder.safetensors").read_bytes()
        assert ("kl" in log_row, has_attention) == ("-kl" in run.name, "no-attention" not in run.name)
        combinations.add(("hellinger" in log_row, "kl" in log_row, has_attention))
    assert len(combinations) == 6


def test_reconstruction_table_saves_grids_and_names_fid_network(reproduce, tmp_path):
    save_encoder(create_encoder("conv4", 16, [])[0], network := tmp_path / "features.safetensors")
    short, long = (
        reproduce("anrot-7", "--steps", steps, "--images", 80, "--fid-encoder", network) for steps in (1, 120)
    )
    assert [row["FID: paper"] for row in long["rows"]] == [3.43, 3.38, 2.75]
    assert all(
        a["Pixel error"] < 0.7 * b["Pixel error"] for a, b in zip(long["rows"], short["rows"], strict=True)
    )
    assert f"FID by {network}, between 80 test images" in long["notes"][2]
    assert [Image.open(file).size for file in tmp_path.glob("*.png")] == [(146, 146)] * 4


def test_flop_count_matches_formula(reproduce):
    conv4 = reproduce("anrot-12")["rows"][0]
    multiplications = 9 * 64 * (3 * 84**2 + 64 * (42**2 + 21**2 + 10**2))
    assert conv4["GFLOP"] == round(2 * 16 * multiplications / 1e9, 2)


def test_every_table_has_published_values():
    for key, builder in (("accuracy", anrot.build_accuracy_table), ("ablations", anrot.build_ablation_table)):
        assert {name for function, name in TABLES.values() if function is builder} == set(
            PUBLISHED["anrot"][key]
        )


def test_imprinting_settings_share_runs(reproduce, tmp_path):
    overrides = [
        *SMALL_OVERRIDES,
        "network.pretrained=false",
        "finetune.epochs=0",
        "finetune.steps=2",
        "finetune.batch=8",
    ]
    all_rows, novel, transfer, curves = (
        reproduce(f"flat-{name}", "--steps", 10, overrides=overrides)["rows"]
        for name in (1, 2, 3, "figure-4")
    )
    assert len(list(tmp_path.glob("runs/*/*"))) == 3
    assert [row["K=1: paper"] for row in novel] == [5.25, None, 18.67, 18.51, 19.52]
    assert "K=10" in novel[0]
    assert "K=20" not in novel[0]  # Half of 20 images are for testing.
    for all_row, part, transfer_row in zip(all_rows, novel, transfer, strict=True):
        assert all_row["K=1"] == pytest.approx((all_row["Base, after K=1"] + part["K=1"]) / 2, abs=0.11)
        assert transfer_row["K=1"] >= part["K=1"] or all_row["Method"] != "Imprinting"
    assert transfer[2]["K=1"] > transfer[0]["K=1"] + 30
    assert (len(curves), curves[-1]["Without, K=1"]) == (10, novel[1]["K=1"])
    assert Image.open(tmp_path / "flat-figure-4.png").width > 500


def test_flat_episode_tables_score_above_chance(reproduce, tmp_path_factory):
    overrides = [
        *SMALL_OVERRIDES,
        "finetune.epochs=1",
        "network.backbone=resnet12-narrow",
        "stages.classes.batch=16",
    ]
    rows = reproduce("flat-4", "--steps", 2, overrides=overrides)["rows"]
    assert [(row["5-shot: paper"], row["5-shot"]["accuracy"] > 50) for row in rows] == [
        (77.14, True),
        (75.15, True),
    ]
    other = write_image_dataset(tmp_path_factory.mktemp("other"), dict.fromkeys("abcde", 20), seed=1, size=16)
    table = reproduce("flat-5", "--steps", 2, "--test-data", other, overrides=overrides)
    assert table["rows"][0]["5-shot"]["accuracy"] > 50
    assert f"Tested on 5 classes of {other}." in table["notes"]


def test_warp_gain_uses_paired_episodes(reproduce):
    table = reproduce("flat-gain", "--minutes", 0.006)
    flat, *others = table["rows"]
    assert flat["Budget"].split()[0] == others[0]["Budget"].split()[0]
    for other in others:
        gain = flat["1-shot"]["accuracy"] - other["1-shot"]["accuracy"]
        assert other["1-shot: FLAT's lead"]["accuracy"] == pytest.approx(gain, abs=1e-9)
    assert (len(others), "h32" in table["notes"][-1]) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["anrot2"], "Did you mean 'anrot-2'"),
        (["anrot-4"], "Pass its images with --root"),
        (["anrot-2", "--minutes", 0], "above 0"),
        (["anrot-2", "--minutes", 1, "--steps", 1], "not both"),
    ],
)
def test_invalid_arguments_exit_with_message(cli, tmp_path, arguments, message):
    cli_result = cli("reproduce", *arguments, "-o", tmp_path)
    assert (cli_result.status, message in cli_result.stderr) == (2, True)


@given(st.integers(0, 999), st.integers(3, 40), st.integers(3, 40))
def test_frechet_distance_matches_matrix_square_root(seed, first_count, second_count):
    generator = np.random.default_rng(seed)
    first, second = (
        generator.normal(size=(count, 6)) @ generator.normal(size=(6, 6))
        for count in (first_count, second_count)
    )
    first_covariance, second_covariance = np.cov(first.T), np.cov(second.T)
    root = np.sqrt(linalg.eigvals(first_covariance @ second_covariance)).real.sum()
    expected = (
        ((first.mean(0) - second.mean(0)) ** 2).sum()
        + np.trace(first_covariance + second_covariance)
        - 2 * root
    )
    assert fid.compute_frechet_distance(torch.tensor(first), torch.tensor(second)) == pytest.approx(
        expected, rel=1e-4
    )


def test_fid_uses_standard_network_or_falls_back_offline(monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as module

    monkeypatch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
    monkeypatch.setattr(module, "load_state_dict_from_url", lambda *_, **__: {})
    network = fid.load_fid_network()
    assert (network.name, network.embed(torch.rand(2, 3, 32, 32)).shape) == (fid.STANDARD_NETWORK, (2, 2048))

    def raise_network_error(*_, **__):
        raise OSError

    monkeypatch.setattr(module, "load_state_dict_from_url", raise_network_error)
    monkeypatch.setattr(fid, "load_encoder", lambda name: create_encoder("conv4", 16, [])[0])
    assert fid.load_fid_network().name == "inception_v3.tv_in1k"

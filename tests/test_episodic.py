"""`evaluate --classifier` against a real fit on the same episodes."""

import json

import numpy as np
import pytest
from image_generation import generate_color_image

from handful import Classifier
from handful.classifier.episodic import evaluate_classifier
from handful.datasets.opening import open_dataset
from handful.encoders.files import load_encoder
from handful.evaluation.conditions import Perturbation
from handful.evaluation.evaluator import Evaluator
from handful.heads.registry import make_head


def write_color_classes(root, separation):
    generator = np.random.default_rng(0)
    for class_index in range(4):
        (root / str(class_index)).mkdir()
        for index in range(24):
            image = generate_color_image(128 + separation * np.eye(4, 3)[class_index], generator)
            image.save(root / str(class_index) / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Return classes that overlap, so that two different classifiers would disagree."""
    return write_color_classes(tmp_path_factory.mktemp("episodic"), separation=5)


def create_evaluator(encoder_config, data_directory, shot):
    dataset = open_dataset(data_directory, split="all", photo_size=32)
    return Evaluator(load_encoder(*encoder_config.values()), dataset, 3, shot, 12, 3)


@pytest.mark.parametrize("shot", [1, 5, 12])
def test_accuracy_equals_a_fit_on_each_support(encoder_config, data_directory, shot):
    evaluator, expected = create_evaluator(encoder_config, data_directory, shot), []
    episodes = evaluator.episodes
    for support, queries in zip(episodes.support, episodes.queries, strict=True):
        support_images, query_images = (
            evaluator.dataset.images(evaluator.image_indices[indices]) for indices in (support, queries)
        )
        model = Classifier(**encoder_config).fit(support_images, episodes.support_labels)
        expected.append(100 * model.score(query_images, episodes.query_labels))
    assert evaluate_classifier(evaluator, make_head("hellinger")).by_episode == pytest.approx(expected)
    assert max(expected) < 100


@pytest.mark.parametrize(("kind", "max_accuracy"), [("noise", 60), ("pgd", 0)])
def test_perturbation_lowers_query_accuracy(encoder_config, tmp_path, kind, max_accuracy):
    data_directory = write_color_classes(tmp_path, separation=25)
    evaluator, head = create_evaluator(encoder_config, data_directory, 5), make_head("hellinger")
    clean, perturbed = (
        evaluate_classifier(evaluator, head, Perturbation(kind, strength, 5)) for strength in (0, 0.5)
    )
    assert (clean.accuracy, clean.displacement) == (perturbed.clean_accuracy, 0)
    assert clean.accuracy > 70
    assert perturbed.accuracy <= max_accuracy
    assert perturbed.displacement > 0


def test_classifier_option_is_reported_and_validated(cli, encoder_options, data_directory):
    command = ["evaluate", *encoder_options[1:], "--data", data_directory, "--split", "all", "--way", 3]
    command += ["--episodes", 2, "--classifier"]
    assert json.loads(cli(*command, "--json").stdout)["classifier"] is True
    assert "whole classifier" in cli(*command).stdout
    for options, message in ((["--head", "tim"], "transductive"), (["--finetune"], "--classifier")):
        result = cli(*command, *options)
        assert (result.status, message in result.stderr) == (2, True)

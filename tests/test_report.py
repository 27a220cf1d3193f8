import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from image_generation import list_files_and_labels, write_image_dataset
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from handful import Classifier, HandfulError, load, write_report
from handful.evaluation.robustness import count_robust_correct
from handful.report.assessment import assess_accuracy, assess_robustness, suggest_next_steps
from handful.report.metrics import Proportion, ReportMetrics

MARKUP_LABEL = '<img src=x onerror=alert(1)> & "é"'


@pytest.fixture
def mislabelled_dataset(test_directory, train_directory, tmp_path):
    """Return 12 new images, 2 of them mislabelled, with 5 examples, a duplicate and 3 of another class."""
    data = shutil.copytree(test_directory, tmp_path / "data")
    for file in sorted(data.glob("red/*"))[:2]:
        file.rename(data / "blue" / f"was-red-{file.name}")
    shutil.copytree(train_directory / "green", data / "green", dirs_exist_ok=True)
    shutil.copy(data / "green" / "1-0.png", data / "green" / "copy.png")
    return write_image_dataset(data, {"white": 3})


def test_metrics_count_only_new_images(model_file, mislabelled_dataset, tmp_path):
    model = load(model_file)
    metrics = write_report(model, tmp_path / "r.html", mislabelled_dataset, attacked=6)
    test_set = metrics.test_set
    assert metrics.accuracy == (10, 12)
    assert (test_set.seen_count, test_set.repeat_count, metrics.ood_detection_rate.total) == (5, 1, 3)
    files, labels = zip(*((sample.source, sample.example.label) for sample in test_set.samples), strict=True)
    matrix = [[counts[index] for index in range(len(model.classes_))] for counts in metrics.confusion_counts]
    assert matrix == confusion_matrix(labels, model.predict(files)).tolist()
    expected_accuracies, expected_confidences = calibration_curve(
        model.predict(files) == labels, model.predict_proba(files).max(1), n_bins=10
    )
    assert list(metrics.calibration_curve) == pytest.approx(expected_confidences)
    assert [accuracy.value for accuracy in metrics.calibration_curve.values()] == pytest.approx(
        expected_accuracies
    )
    assert {accuracy.total for accuracy in metrics.attack_curve.values()} == {6}
    assert metrics.noise_curve[0] == metrics.accuracy
    counts = count_robust_correct(
        model.to_module(), test_set.load_attack_sample, np.flatnonzero(metrics.is_correct), [1e-5, 0.05, 1]
    )
    assert 10 == counts[0] >= counts[1] >= counts[2] == 0


def test_report_is_self_contained_and_shows_examples(
    cli, model_file, mislabelled_dataset, train_directory, tmp_path, monkeypatch
):
    def render_report(*options):
        result = cli(
            "report", model_file, mislabelled_dataset, "-o", tmp_path / "r.html", "--attacked", 0, *options
        )
        assert "83% of 12" in result.stdout
        assert "Left out 5 image(s)" in result.stderr
        return (tmp_path / "r.html").read_text("utf-8")

    html = render_report()
    assert set(re.findall(r'(?:src|href)="(.{5})', html)) == {"data:"}
    assert str(tmp_path.parent) not in html
    assert html.count("data:image/jpeg") == 6
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path / "empty-cache"))
    html = render_report()
    assert (html.count("data:image/jpeg"), "--examples" in html) == (2, True)
    assert render_report("--examples", train_directory).count("data:image/jpeg") == 6


def test_modified_example_has_no_thumbnail(encoder_config, train_directory, mislabelled_dataset, tmp_path):
    model = Classifier(**encoder_config).fit(shutil.copytree(train_directory, tmp_path / "examples"))
    for file in tmp_path.glob("examples/*/*"):
        shutil.copy(next(mislabelled_dataset.glob("white/*")), file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_CACHE", str(next(mislabelled_dataset.glob("white/*")) / "not-a-directory"))
        model.save(tmp_path / "model")
        write_report(model, tmp_path / "r.html", mislabelled_dataset, attacked=0)
    assert (tmp_path / "r.html").read_text("utf-8").count("data:image/jpeg") == 2


def test_data_without_new_images_is_rejected(model_file, train_directory, tmp_path):
    for data, message in (
        (train_directory, "learns from"),
        (write_image_dataset(tmp_path / "d", {"white": 1}), "None of"),
    ):
        with pytest.raises(HandfulError, match=message):
            write_report(load(model_file), tmp_path / "r.html", data)
    assert not (tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    ("correct_counts", "expected"),
    [
        ([10, 9, 9], ["It withstands fog up to 2."]),
        ([10, 9, 5], ["It withstands fog up to 1.", "It partly withstands fog up to 2."]),
        ([10, 8, 4], ["It partly withstands fog up to 1.", "It does not withstand fog of 2."]),
        ([10, 2, 9], ["It does not withstand fog of 1."]),
        ([0, 0, 0], []),
    ],
)
def test_robustness_headlines_match_accuracy_curve(correct_counts, expected):
    curve = {strength: Proportion(count, 12) for strength, count in enumerate(correct_counts)}
    assert [assessment.headline for assessment in assess_robustness(curve, "fog", str, "")] == expected


def build_metrics(confusion):
    """Return metrics whose `confusion[target][prediction]` images have those outcomes."""
    counts = np.array(confusion)
    targets, predictions = (np.repeat(part.ravel(), counts.ravel()) for part in np.indices(counts.shape))
    model = SimpleNamespace(
        classes=["cat", "dog", "fox"][: len(counts)], support_set=SimpleNamespace(counts=[5] * 3)
    )
    return ReportMetrics(
        model, SimpleNamespace(targets=targets.tolist()), [], predictions, {}, {}, Proportion(0, 0)
    )


@pytest.mark.parametrize(
    ("confusion", "headline", "steps"),
    [
        (
            [[45, 5], [22, 28]],
            "better than guessing, but",
            ["examples of dog (28 of 50", "cat and dog look alike"],
        ),
        (
            [[27, 23], [22, 28]],
            "little better than guessing",
            ["each class name", "Add examples", "look alike"],
        ),
        ([[50, 0], [0, 50]], "nearly always right", ["Use it as it is"]),
        ([[3, 0], [0, 3]], "too few images", ["at least 50"]),
        ([[90, 0, 0], [3, 1, 0], [0, 0, 0]], "often misses dog", ["of dog", "3 times", "Test it on fox"]),
    ],
)
def test_assessment_and_next_steps_match_confusion_matrix(confusion, headline, steps):
    metrics = build_metrics(confusion)
    assert headline in assess_accuracy(metrics).headline
    for expected, actual in zip(steps, suggest_next_steps(metrics), strict=True):
        assert expected in actual


def test_class_name_in_other_case_is_matched_or_reported(model_file, test_directory, tmp_path):
    files, labels = list_files_and_labels(test_directory)
    renamed = [label.upper() if label == "red" else label for label in labels]
    renamed[0] = "Blue"  # Beside "blue", it may be another class.
    metrics = write_report(load(model_file), tmp_path / "r.html", files, renamed, attacked=0)
    assert metrics.accuracy == (11, 11)
    assert metrics.test_set.class_warnings == [
        "The class 'RED' is scored as the model's 'red'.",
        "The model has no class 'Blue'.",
    ]
    html = (tmp_path / "r.html").read_text("utf-8")
    assert html.index("What to do next") < html.index('id="accuracy"') < html.index("Blue")


def test_browser_shows_escaped_names_without_overflow(
    page, encoder_config, train_directory, mislabelled_dataset, tmp_path
):
    names = {"red": MARKUP_LABEL, "blue": "b" * 150}
    train_data, test_data = (
        (files, [names.get(label, label) for label in labels])
        for files, labels in map(list_files_and_labels, (train_directory, mislabelled_dataset))
    )
    write_report(Classifier(**encoder_config).fit(*train_data), tmp_path / "r.html", *test_data, attacked=2)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / "r.html").as_uri())
    assert page.locator("#matrix tbody th").all_inner_texts() == [MARKUP_LABEL, "b" * 150, "green"]
    assert page.locator("#matrix tbody tr:nth-child(2) td").all_inner_texts() == ["2", "4", ""]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 9
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

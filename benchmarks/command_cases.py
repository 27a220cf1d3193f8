"""The cases that `commands.py` times. Paths are relative, and some are the outputs of earlier cases."""

from typing import NamedTuple

SMALL_ENCODER_OPTIONS = "--encoder resnet18.a1_in1k --size 64"
SMALL_CLASSIFIER = "Classifier('resnet18.a1_in1k', size=64)"
EVALUATION_ARGUMENTS = "resnet18.a1_in1k --size 32 --data cifar-fs --root cifar"
EVALUATION_SETUP = """
from handful import Evaluator, Perturbation, load_encoder, open_dataset
encoder, data = load_encoder('resnet18.a1_in1k', size=32), open_dataset('cifar-fs', 'cifar')
"""
TRAINING_SETUP = """
import pathlib, tempfile
from handful import load_recipe, open_dataset, train
splits = [open_dataset('cifar-fs', 'cifar', split) for split in ('train', 'val')]
"""


class Case(NamedTuple):
    title: str
    command: str  # The arguments of `handful`.
    python_setup: str = ""  # The imports, and loading a model.
    python_call: str = ""
    modified_model: str = ""  # The model that the command gets a fresh copy of, named `copy`.
    is_cold_only: bool = False  # Too long to repeat, and it uses no cache.


def build_fit_case(
    title: str, data: str, model: str, options: str = "", estimator: str = "Classifier()"
) -> Case:
    command, call = f"fit {data} -o {model} {options}", f"{estimator}.fit('{data}').save('out/model')"
    return Case(f"`fit`, {title}", command, "from handful import Classifier", call)


def build_model_case(model: str, title: str, command: str, call: str) -> Case:
    """Return the case of a command whose first argument is `model`."""
    name, _, arguments = command.partition(" ")
    modified_model = model if name in {"add", "remove"} else ""
    setup = f"import copy, glob, handful\nmodel = handful.load('{model}')"
    command = f"{name} {'copy' if modified_model else model} {arguments}"
    return Case(f"`{name}`, {title}", command, setup, call, modified_model)


def build_predict_case(model: str, title: str, directory: str) -> Case:
    return build_model_case(
        model, title, f"predict {directory} --format csv", f"model.predict('{directory}')"
    )


def build_add_case(model: str, class_count: str) -> Case:
    call = "copy.copy(model).add('1x5').save('out/model')"
    return build_model_case(model, f"one class to {class_count}", "add 1x5", call)


def build_scaling_cases(model: str, class_count: str, test_directory: str) -> list[Case]:
    """Return the cases whose time depends on the number of classes."""
    title, report_path = f"{class_count} classes", "out/report.html"
    rows = [
        (f"one class from {class_count}", "remove 0", "copy.copy(model).remove('0').save('out/model')"),
        (title, "info", "model.describe()"),
        (title, f"export -o {model}.onnx", "handful.export_onnx(model, 'out/model.onnx')"),
        (f"{title}, to the first response", "serve --port 0", ""),
        (
            f"{title}, 10 images attacked",
            f"report {test_directory} -o {report_path} --attacked 10",
            f"handful.write_report(model, '{report_path}', '{test_directory}', attacked=10)",
        ),
    ]
    return [build_add_case(model, class_count), *(build_model_case(model, *row) for row in rows)]


def build_explain_case(title: str, directory: str) -> Case:
    call = f"[handful.heat_map(model, path) for path in glob.glob('{directory}/*')]"
    return build_model_case("ten", title, f"explain {directory} -o out/maps.png", call)


def build_evaluate_case(title: str, **parameters: int) -> Case:
    options = " ".join(f"--{name} {value}" for name, value in parameters.items())
    call = f"Evaluator(encoder, data, **{parameters}).run('hellinger')"
    return Case(f"`evaluate`, {title}", f"evaluate {EVALUATION_ARGUMENTS} {options}", EVALUATION_SETUP, call)


def build_attack_case(episode_count: int) -> Case:
    command = f"evaluate {EVALUATION_ARGUMENTS} --attack pgd --queries 2 --episodes {episode_count}"
    call = f"evaluator = Evaluator(encoder, data, queries=2, episodes={episode_count})\n"
    call += "evaluator.run('hellinger', Perturbation('pgd', 8 / 255))"
    return Case(f"`evaluate`, PGD on {10 * episode_count} queries", command, EVALUATION_SETUP, call)


def build_sweep_case(episode_count: int) -> Case:
    command = f"sweep {EVALUATION_ARGUMENTS} --episodes {episode_count} --strengths 0.1,0.2 -o out"
    call = f"evaluator = Evaluator(encoder, data, episodes={episode_count})\n"
    call += "[evaluator.run('hellinger', Perturbation('noise', sigma)) for sigma in (0, 0.1, 0.2)]"
    return Case(f"`sweep`, two noise levels, {episode_count:,} episodes", command, EVALUATION_SETUP, call)


def build_train_case(step_count: int) -> Case:
    command = f"train protonet --data cifar-fs --root cifar --steps {step_count} -o out"
    command += " --set validation.count=1"
    call = "train(load_recipe('protonet', ['validation.count=1']), *splits, "
    call += f"pathlib.Path(tempfile.mkdtemp(dir='out')), steps={step_count})"
    return Case(f"`train protonet`, {step_count} steps", command, TRAINING_SETUP, call)


CASES = [
    Case("`demo`", "demo -o out"),
    build_fit_case("10 classes of 5", "10x5", "ten"),
    build_fit_case("the same at 12 megapixels", "10x5-large", "out/model"),
    build_fit_case("1,000 classes of 5*", "1000x5", "thousand", SMALL_ENCODER_OPTIONS, SMALL_CLASSIFIER),
    build_fit_case("2 classes of 2,000*", "2x2000", "out/model", SMALL_ENCODER_OPTIONS, SMALL_CLASSIFIER),
    Case("`fit --robust`, 5 steps", "fit 10x5 -o out/model --robust --set steps=5"),
    build_fit_case("1,000 classes of 5", "1000x5", "default-thousand")._replace(is_cold_only=True),
    build_add_case("default-thousand", "1,000"),
    *build_scaling_cases("ten", "10", "10x5-other"),
    *build_scaling_cases("thousand", "1,000*", "1000x2-other"),
    build_predict_case("ten", "1 file", "1"),
    Case(
        "`predict`, 1 file, from the ONNX file",
        "predict ten.onnx 1",
        "import handful\nmodel = handful.load_onnx('ten.onnx')",
        "model.classify('1')",
    ),
    build_predict_case("ten", "50 images of 12 megapixels", "10x5-large"),
    build_predict_case("thousand", "5,000 files, 1,000 classes*", "5000"),
    build_predict_case("thousand", "50,000 files, 1,000 classes*", "50000"),
    build_explain_case("1 image", "1"),
    build_explain_case("10 images", "10"),
    build_evaluate_case("600 episodes", shot=5),
    build_evaluate_case("10,000 episodes", shot=5, episodes=10_000),
    build_evaluate_case("600 of 20-way 20-shot", way=20, shot=20),
    build_attack_case(5),
    build_attack_case(50),
    build_sweep_case(600),
    build_sweep_case(10_000),
    build_train_case(5),
    build_train_case(50),
    Case("`reproduce anrot-12`", "reproduce anrot-12 -o out"),
]

import os
import shutil
from dataclasses import dataclass

import pytest
import safetensors.torch
import timm
import torch
from hypothesis import settings
from image_generation import COLORS, write_image_dataset

from handful import Classifier, defaults
from handful.cli.main import run
from handful.encoders.files import load_encoder
from handful.errors import HandfulError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime before handful does.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # For pytest-xdist's workers, whose threads share the cores.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_DEVICE", os.environ.get("HANDFUL_DEVICE", "cpu"))
        patch.setenv("HANDFUL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def encoder_config(tmp_path_factory):
    """The settings of a small encoder with random weights, which separates colours."""
    torch.manual_seed(0)
    weights = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), weights)
    return {"encoder": "test_resnet", "weights": weights, "size": 32}


@pytest.fixture(scope="session")
def encoder_options(encoder_config):
    return [word for name, value in encoder_config.items() for word in (f"--{name}", value)]


@pytest.fixture(scope="session")
def default_encoder():
    try:
        return load_encoder(defaults.ENCODER)
    except HandfulError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def train_directory(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("photos"), dict.fromkeys(list(COLORS)[:3], 5))


@pytest.fixture(scope="session")
def test_directory(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("queries"), dict.fromkeys(list(COLORS)[:3], 4), seed=1)


@pytest.fixture(scope="session")
def shared_model_file(tmp_path_factory, encoder_config, train_directory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    Classifier(**encoder_config).fit(train_directory).save(path)
    return path


@pytest.fixture
def model_file(shared_model_file, tmp_path):
    return shutil.copy(shared_model_file, tmp_path / "model.safetensors")


@dataclass
class CliResult:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    def run_cli(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run_cli


@pytest.fixture
def page():
    """A tab of headless Chromium, whose scripts must raise no error."""
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed.")
    browser_arguments = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable, args=browser_arguments) as browser,
    ):
        browser_page, errors = browser.new_page(), []
        browser_page.on("pageerror", lambda error: errors.append(error))
        yield browser_page
    assert not errors

"""Write the fixture archives of release 8105488. This documents the method: never regenerate them.

It runs only against that commit's source, some of whose internal names it uses:

    git archive 8105488 src | tar -x -C OLD
    PYTHONPATH=OLD/src python tests/released/generate_fixtures.py models default-encoder

The archives are solid, so an encoder that several model files hold takes space once.
"""

import json
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import safetensors.torch
import timm
import torch
from handful.data.enlarging import lanczos_weights
from handful.training.run_folder import RunFolder
from PIL import Image, ImageOps
from query_variants import build_query_variants
from sklearn.datasets import load_digits

import handful
from handful.cli.main import run
from handful.encoders.files import load_encoder

FIXTURE_DIRECTORY = Path(__file__).resolve().parent
HEAD_NAMES = ["hellinger", "prototype", "simpleshot", "matching", "imprint", "linear", "cosine"]
CLASS_COLORS = {"amber": (190, 130, 70), "olive": (140, 150, 70), "slate": (110, 125, 165)}
IMAGE_SIZE = 32
RESUMED_RECIPE = """\
steps = 8
compile = "never"
network = { backbone = "conv4", size = 16, branch = "copy", mirrored = true }
optimiser = { name = "muon", rate = 8e-3, weight_decay = 0.1, schedule = "constant", clip = 5 }
validation = { count = 2, shot = 2, episodes = 4 }

[stages.attacked]
losses = { classes = 1, rotation = 0.5, warp = 1 }
batch = 16
jitter = 0.2
turned = 0.5
mixup = 0.2
views = ["attacked"]
epsilon = "2/255"
random_start = true
ramp = 0.25
guard = 3
attack_steps = 2
"""


def run_cli(command, expected_status=0):
    try:
        run(command.split())
    except SystemExit as exit_request:
        assert exit_request.code == expected_status, command


def generate_image(generator, color, width, height, noise_std=0):
    texture = np.clip(color + generator.normal(0, 22, 3) + generator.normal(0, 30, (4, 4, 3)), 0, 255)
    smooth = Image.fromarray(texture.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(smooth) + generator.normal(0, noise_std, (height, width, 3))
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def generate_tiny_image(generator, color, size):
    """Reject images whose upscaled pixels are near a rounding tie: their hash would depend on the CPU."""
    while True:
        image = generate_image(generator, color, size, size)
        planes = np.asarray(image, np.float64).transpose(2, 0, 1)
        filters = [lanczos_weights(size, new_size) for new_size in (16, IMAGE_SIZE)]
        if all(np.abs(weights @ planes @ weights.T % 1 - 0.5).min() > 2e-4 for weights in filters):
            return image


def save_image(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_image_datasets():
    generator = np.random.default_rng(0)
    for split in ("support", "queries"):
        for label, color in CLASS_COLORS.items():
            images = {
                "exact.png": generate_image(generator, color, IMAGE_SIZE, IMAGE_SIZE),
                "small.png": generate_image(generator, color, 20, 12),
                "tiny.png": generate_tiny_image(generator, color, 8 if label == "amber" else 4),
                "large.png": generate_image(generator, color, 75, 50),
                "large.jpg": generate_image(generator, color, 400, 300),  # Decoded at a reduced scale.
                "noisy.png": generate_image(generator, color, IMAGE_SIZE, IMAGE_SIZE, noise_std=38),
            }
            for name, image in images.items():
                save_image(image, f"{split}/{label}/{label}-{name}")
    for index in range(3):
        save_image(generate_image(generator, (230, 20, 230), 24, 24), f"new-class/violet/{index}.png")
        save_image(generate_image(generator, (10, 240 - 110 * index, 10), 24, 24), f"queries/ood/{index}.png")
    colors = [(red, green, blue) for red in (40, 215) for green in (40, 215) for blue in (40, 215)]
    for class_index, color in enumerate(colors):
        split = "val" if class_index in (0, 7) else "train"
        for index in range(6):
            save_image(generate_image(generator, color, 16, 16), f"dataset/{split}/{class_index}/{index}.png")


def write_random_weights(model_name, path):
    """Round each kernel to a few levels, which compress well, and fit the batch norms to the support set."""
    torch.manual_seed(0)
    network = timm.create_model(model_name)
    images = [Image.open(file).resize((IMAGE_SIZE,) * 2) for file in sorted(Path("support").glob("*/*"))]
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                step = 2 ** (2 * module.weight.std()).log2().round()
                module.weight.copy_((module.weight / step).round() * step + 0.0)
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.weight.fill_(0.5)
                module.momentum = 1.0
        network(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1)
    safetensors.torch.save_file(network.state_dict(), path)


def record_predictions(model, images):
    results = model.classify(images)
    return {
        "labels": [result.label for result in results],
        "probabilities": [np.asarray(result.probabilities, float).round(6).tolist() for result in results],
        "unknown": [bool(result.unknown) for result in results],
        "novelty": [round(float(result.novelty), 6) for result in results],
    }


def record_classifier(path):
    model = handful.load(path)
    outputs = record_predictions(model, sorted(Path("queries").glob("*/*")))
    return outputs | {
        "classes": model.classes_.tolist(),
        "description": model.describe(),
        "summary": asdict(model.summary_),
    }


def record_embeddings(path):
    images = np.stack([Image.open(file) for file in sorted(Path("dataset/val").glob("*/*"))])
    with torch.no_grad():
        embeddings = load_encoder(path)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    return embeddings.double().numpy().round(6).tolist()


def write_interrupted_run():
    """Interrupt a run after its first validation, and record what the same command then reaches."""
    Path("resumed.toml").write_text(RESUMED_RECIPE, "utf-8")
    command, save_checkpoint = "train resumed.toml --data dataset --seed 1 -o", RunFolder.save_checkpoint

    def save_and_interrupt(self, progress, groups):
        save_checkpoint(self, progress, groups)
        if progress.best:
            raise KeyboardInterrupt

    with mock.patch.object(RunFolder, "save_checkpoint", save_and_interrupt):
        run_cli(f"{command} interrupted-run", expected_status=130)
    shutil.rmtree("interrupted-run/tensorboard")
    shutil.copytree("interrupted-run", "../finished-run")
    run_cli(f"{command} ../finished-run")
    log_rows = [json.loads(line) for line in Path("../finished-run/log.jsonl").read_text().splitlines()]
    assert log_rows[-1]["val_score"] >= log_rows[0]["val_score"], "The final weights must be selected."
    return {
        "arguments": [*command.split(), "interrupted-run"],
        "log": log_rows,
        "embeddings": record_embeddings("../finished-run/encoder.safetensors"),
    }


def write_models():
    write_image_datasets()
    for model_name in ("test_resnet", "test_efficientnet"):
        write_random_weights(model_name, f"../{model_name}.safetensors")
    resnet, efficientnet = (
        f"--encoder {name} --weights ../{name}.safetensors --size {IMAGE_SIZE}"
        for name in ("test_resnet", "test_efficientnet")
    )
    run_cli(
        "train anrot --data dataset -o ../gaussian-run --steps 10 --set network.backbone=conv4"
        " --set network.size=16 --set stages.small.batch=12 --set stages.classes.batch=12"
        " --set stages.episodes.way=4 --set validation.count=0"
        " --set stages.episodes.losses.reconstruction=0"  # Its decoder would double the file size.
    )
    shutil.copy("../gaussian-run/encoder.safetensors", "gaussian-encoder.safetensors")
    resumed_run = write_interrupted_run()
    fit_options = {name: f"{resnet} --head {name}" for name in HEAD_NAMES} | {
        "gaussian": "--encoder gaussian-encoder.safetensors",
        "mirrored": "--encoder interrupted-run/encoder.safetensors",
        # One AdamW step moves each weight by about +-learning rate, so the weights still compress well.
        "robust": f"{efficientnet} --robust --set steps=1 --set optimiser.schedule=constant"
        " --set optimiser.rate=0.001 --validation queries",
        "finetuned": f"{efficientnet} --finetune --set finetune.steps=1"
        " --set finetune.optimiser.schedule=constant",
    }
    for name, options in fit_options.items():
        run_cli(f"fit support -o {name}.safetensors {options}")
    run_cli("export prototype.safetensors -o prototype.onnx")
    onnx_results = handful.load_onnx("prototype.onnx").classify(sorted(Path("queries").glob("*/*")))
    return {
        "classifiers": {name: record_classifier(f"{name}.safetensors") for name in fit_options},
        "encoders": {
            path: record_embeddings(path)
            for path in ("gaussian-encoder.safetensors", "interrupted-run/encoder.safetensors")
        },
        "resumed_run": resumed_run,
        "onnx": [[result.label, float(result.confidence), bool(result.unknown)] for result in onnx_results],
    }


def write_default_encoder_model():
    """Fit on similar digits, and drop every tensor that equals the published weights byte for byte."""
    digits, generator = load_digits(), np.random.default_rng(0)  # UCI optdigits, Alpaydin and Kaynak.
    for label in (3, 5, 8, 9):
        for index, pixels in enumerate(generator.permutation(digits.images[digits.target == label])[:7]):
            image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
            image = ImageOps.posterize(image.resize((72, 72), Image.Resampling.BICUBIC), 4)
            save_image(image, f"{'support' if index < 2 else 'queries'}/{label}/{index}.png")
    handful.Classifier().fit("support").save("../default.safetensors")
    model = handful.load("../default.safetensors")
    repository = "timm/vit_small_patch14_dinov2.lvd142m"
    published = safetensors.torch.load_file(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    with safetensors.safe_open("../default.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load_file("../default.safetensors")
    omitted_keys = [key for key in published if torch.equal(published[key], tensors[f"encoder.{key}"])]
    for key in omitted_keys:
        del tensors[f"encoder.{key}"]
    safetensors.torch.save_file(tensors, "stripped.safetensors", metadata)
    variants = build_query_variants(Path("queries"))
    return {
        "repository": repository,
        "omitted_keys": omitted_keys,
        "predictions": {name: record_predictions(model, images) for name, images in variants.items()},
    }


def write_archive(path):
    """Archive the working directory without owners or timestamps."""
    with lzma.open(path, "wb", preset=7 | lzma.PRESET_EXTREME) as stream:
        archive = tarfile.TarFile(fileobj=stream, mode="w")
        for file in sorted(Path().rglob("*")):
            if file.is_file() and not file.name.startswith("."):
                member = tarfile.TarInfo(file.as_posix())
                member.size = file.stat().st_size
                with file.open("rb") as contents:
                    archive.addfile(member, contents)
        archive.close()


if __name__ == "__main__":
    for archive_name in sys.argv[1:]:
        write_files = {"models": write_models, "default-encoder": write_default_encoder_model}[archive_name]
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ.update(
                HANDFUL_DEVICE="cpu", HANDFUL_PRECISION="float32", HANDFUL_CACHE=temporary_directory
            )
            (content_directory := Path(temporary_directory, "content")).mkdir()
            with chdir(content_directory):
                Path("expected.json").write_text(json.dumps(write_files()), "utf-8")
                write_archive(FIXTURE_DIRECTORY / f"{archive_name}-8105488.tar.xz")

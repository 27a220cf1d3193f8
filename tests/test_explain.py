import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels
from PIL import Image
from torch import nn

from handful import Classifier, HandfulError, heat_map, load
from handful.encoders.factory import create_encoder
from handful.encoders.files import save_encoder
from handful.explain.saliency import GradCam, compute_attention_maps, compute_total_variation

PATCHES = {"stripes": np.indices((64, 64))[0] // 6 % 2, "dots": (np.indices((64, 64)) // 6 % 2).prod(0)}
PATCH_COLORS = {"stripes": (255, 30, 30), "dots": (30, 30, 255)}
CORNERS = [(8, 8), (8, 152), (152, 8), (152, 152)]


def generate_patch_image(generator, **corners):
    """Return a smooth grey image of 224 pixels, with each named class's patch at its corner."""
    background = Image.fromarray(generator.integers(100, 160, (6, 6), np.uint8)).resize((224, 224))
    pixels = np.array(background.convert("RGB"))
    for name, (top, left) in corners.items():
        pixels[top : top + 64, left : left + 64] = PATCHES[name][..., None] * PATCH_COLORS[name]
    return pixels


def write_random_encoder(path, name, size, **options):
    torch.manual_seed(0)
    encoder = create_encoder(name, size, [], **options).encoder
    for _ in range(20):  # Accumulates batch-norm statistics.
        encoder.train()(torch.rand(4, 3, 4, 4))
    save_encoder(encoder.eval(), path)
    return path


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_heatmap_peaks_on_target_class_patch(request, tmp_path, kind):
    if kind == "transformer":
        encoder = request.getfixturevalue("default_encoder")
        save_encoder(encoder, file := tmp_path / "e.safetensors")
    else:
        file = write_random_encoder(tmp_path / "e.safetensors", "resnet12-narrow", 112)
    generator = np.random.default_rng(0)
    examples = [generate_patch_image(generator, **{name: corner}) for name in PATCHES for corner in CORNERS]
    model = Classifier(file).fit(examples, [name for name in PATCHES for _ in CORNERS])
    for stripes, dots in (CORNERS[::3], CORNERS[2:0:-1]):
        image = generate_patch_image(generator, stripes=stripes, dots=dots)
        for name, (top, left) in (("stripes", stripes), ("dots", dots)):
            heatmap = heat_map(model, image, name).heat
            quadrant_sums = heatmap.view(2, len(heatmap) // 2, 2, -1).sum((1, 3))
            # One case is nearly a tie, which the processor's precision decides.
            assert quadrant_sums[top // 112, left // 112] > max(
                0.9 * quadrant_sums.max(), 0.3 * quadrant_sums.sum()
            )


def test_grad_cam_equals_cam_for_linear_classifier():
    torch.manual_seed(0)
    encoder, image = create_encoder("resnet12-narrow", 32, []).encoder, torch.rand(1, 3, 32, 32)
    module = nn.Sequential(encoder, linear := nn.Linear(256, 3)).requires_grad_(False)
    vars(module)["encoder"] = encoder
    maps = encoder.network.last_stage(encoder.network.forward_trunk(encoder.preprocess(image)))
    for target, weights in enumerate(linear.weight - linear.weight.mean(0)):
        expected = torch.einsum("c,nchw->nhw", weights, maps).relu()[None]
        expected = nn.functional.interpolate(expected, 32, mode="bilinear")[0, 0]
        torch.testing.assert_close(
            GradCam(module)(image, target), expected / expected.max().clamp_min(1e-30), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("name", "size", "options", "attention_count"),
    [
        ("conv4", 32, {"attention": True}, 4),
        ("resnet12-narrow", 32, {"attention": True, "gaussian": True}, 5),
        ("resnet12-quick", 16, {}, 0),
        ("test_convnext", 64, {}, 0),
        ("test_vit", 48, {}, 1),
        ("test_vit", 48, {"gaussian": True}, 0),
        ("swin_tiny_patch4_window7_224", 64, {}, 0),
    ],
)
def test_every_architecture_has_normalized_heatmaps(
    train_directory, test_directory, tmp_path, name, size, options, attention_count
):
    model = Classifier(write_random_encoder(tmp_path / "e.safetensors", name, size, **options)).fit(
        train_directory
    )
    expected_probabilities = model.predict_proba(test_directory)
    explanation = heat_map(model, list_files_and_labels(test_directory)[0][0])
    assert (explanation.label, len(explanation.attention)) == ("blue", attention_count)
    for heatmap in (explanation.heat, *explanation.attention.values()):
        assert heatmap.shape == (size, size)
        assert 0 <= heatmap.min() < heatmap.max() == 1
    assert np.array_equal(model.predict_proba(test_directory), expected_probabilities)


def test_attention_maps_equal_spatial_gates():
    torch.manual_seed(0)
    encoder, image = create_encoder("conv4", 16, [], attention=True).encoder, torch.rand(1, 3, 16, 16)
    block = encoder.network.stem[0]
    maps = block[:2](encoder.preprocess(image))
    gate = (block[2](maps) / block[2].channel_gate(maps))[0, 0]
    torch.testing.assert_close(compute_attention_maps(encoder, image)["attention 1"], gate / gate.max())


@given(st.integers(0, 10), st.floats(0.1, 10))
def test_total_variation_equals_moved_fraction(shift, scale):
    bar = (torch.arange(20) < 10).float().expand(4, -1)
    assert compute_total_variation(bar, scale * bar.roll(shift, 1)) == pytest.approx(shift / 10, abs=1e-5)


def test_explain_command_plots_clean_and_perturbed_heatmaps(cli, model_file, test_directory, tmp_path):
    figure_path, image = tmp_path / "out.png", list_files_and_labels(test_directory)[0][0]
    result = cli("explain", model_file, test_directory / "red", "-o", figure_path, "--label", "blue")
    assert result.stdout.count(": red,") == 4
    assert Image.open(figure_path).height > Image.open(figure_path).width
    stdout = cli(
        "explain", model_file, image, "-o", figure_path, "--over", "fgsm,noise", "--strengths", "1e-6,0.3"
    ).stdout
    distances = [float(line.split("moved ")[1][:4]) for line in stdout.splitlines() if "moved" in line]
    assert distances[0] == distances[2] == 0
    assert min(distances[1], distances[3]) > 0
    assert Image.open(figure_path).height < Image.open(figure_path).width


def test_explain_command_does_not_overwrite_images(cli, model_file, test_directory):
    first, second = list_files_and_labels(test_directory)[0][:2]
    for output in (first, second):
        assert "would destroy" in cli("explain", model_file, first, "-o", output).stderr
    assert "must end in" in cli("explain", model_file, first, "-o", model_file).stderr
    with pytest.raises(HandfulError, match="Did you mean 'red'"):
        heat_map(load(model_file), first, "reed")

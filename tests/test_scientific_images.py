"""TIFF variants, damaged metadata, and one intensity scale for high-depth images."""

import io
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from image_generation import SCENE
from PIL import Image, ImageCms
from test_images import compute_mean_error

from handful import Classifier, HandfulWarning, UnreadableImageError, heat_map, load
from handful.data.decoding import ImageBytes, decode_image, describe_unread_pages, learn_intensity_scale
from handful.datasets.opening import open_dataset
from handful.encoders.files import load_encoder
from handful.heads.registry import make_head
from handful.serve.workspace import Workspace

GRAY = SCENE[..., 0]
GRAY_RGB, PIXELS_16_BIT = np.dstack([GRAY] * 3), SCENE.astype(np.uint16) * 257
PLANES = PIXELS_16_BIT.transpose(2, 0, 1)
TIFF_CASES = {
    "planar": (PLANES, {"photometric": "rgb", "planarconfig": "separate"}, SCENE),
    "planar bytes": (SCENE.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, SCENE),
    "LZW": (PIXELS_16_BIT, {"compression": "lzw"}, SCENE),
    "big-endian": (PIXELS_16_BIT, {"byteorder": ">", "bigtiff": True, "tile": (16, 16)}, SCENE),
    "white is zero": (65535 - PIXELS_16_BIT[..., 0], {"photometric": "miniswhite"}, GRAY_RGB),
    "float16": ((GRAY / 255).astype("f2"), {}, GRAY_RGB),
    "float64": (GRAY / 255, {}, GRAY_RGB),
    "float colour": ((SCENE / 255).astype("f4"), {"photometric": "rgb"}, SCENE),
    "signed": (GRAY.astype("i2") * 10 - 1000, {}, GRAY_RGB),
    "three bands": (SCENE, {"photometric": "minisblack", "planarconfig": "contig"}, SCENE),
    "gray and alpha": (
        np.dstack([PIXELS_16_BIT[..., 0], np.full_like(PIXELS_16_BIT[..., 0], 65535)]),
        {"photometric": "minisblack", "extrasamples": [2]},
        GRAY_RGB,
    ),
    "ImageJ channels": (PLANES[:2], {"imagej": True, "metadata": {"axes": "CYX"}}, SCENE[..., [0, 1, 1]]),
    "byte channels": (SCENE.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}, SCENE),
    "OME stack": (np.stack([PLANES, 0 * PLANES], 1), {"ome": True, "metadata": {"axes": "CZYX"}}, SCENE),
    "rotated": (np.rot90(PIXELS_16_BIT), {"extratags": [(274, "H", 1, 6, True)]}, SCENE),
}


@pytest.mark.parametrize("name", TIFF_CASES)
def test_tiff_variant_decodes_to_the_expected_pixels(tmp_path, name):
    values, options, expected = TIFF_CASES[name]
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    assert compute_mean_error(decode_image(path), expected) < 0.5
    assert bool(describe_unread_pages([path])) == (name == "OME stack")


@pytest.mark.parametrize(
    ("value", "declared"), [(-32000, "-32000"), (-3.4e38, None), (np.nan, "nan"), (-9999, None)]
)
def test_no_data_pixels_do_not_set_the_range(tmp_path, value, declared):
    values = (GRAY / 255).astype("f4")
    values[0] = value
    tifffile.imwrite(
        path := tmp_path / "a.tif", values, extratags=[(42113, "s", 0, declared, True)] * bool(declared)
    )
    assert compute_mean_error(decode_image(path)[1:], GRAY_RGB[1:]) == 0


def test_five_bands_are_refused_by_their_count(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", np.ones((8, 8, 5), "u2"), photometric="minisblack", planarconfig="contig"
    )
    with pytest.raises(UnreadableImageError, match="5 bands"):
        decode_image(path)


def encode_jpeg(pixels, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", **options)
    return stream.getvalue()


@pytest.mark.parametrize("orientation", [(3, 1, b"\6\0\0\0"), (2, 2, b"6\0\0\0"), (1, 1, b"\6\0\0\0")])
def test_mistyped_exif_tags_keep_the_orientation(orientation):
    entries = struct.pack("<HHI4s", 274, *orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    assert (
        compute_mean_error(decode_image(ImageBytes("a", encode_jpeg(np.rot90(SCENE), exif=exif))), SCENE) < 4
    )


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_is_read_without_its_end_marker_but_not_without_pixels(options):
    content = encode_jpeg(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8), **options)
    assert np.array_equal(decode_image(ImageBytes("a", content[:-2])), decode_image(ImageBytes("a", content)))
    for length in (
        len(content) - 30,
        content.rfind(b"\xff\xd1") if "restart_marker_rows" in options else 900,
    ):
        with pytest.raises(UnreadableImageError, match="cut short"):
            decode_image(ImageBytes("a", content[:length]))


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged"],
    ids=["RGB", "damaged"],
)
def test_cmyk_ignores_a_profile_that_does_not_apply(tmp_path, profile):
    Image.fromarray(SCENE).convert("CMYK").save(path := tmp_path / "a.jpg", icc_profile=profile)
    assert compute_mean_error(decode_image(path), SCENE) < 4


@given(
    st.sampled_from(["u2", "i2", "i4", "i8"]), st.sampled_from([255, 1023, 4095, 16383]), st.integers(1, 200)
)
def test_learnt_scale_gives_the_same_pixels_as_eight_bits(dtype, white, divisor):
    expected = [GRAY, GRAY // divisor]
    images = [np.rint(pixels * (white / 255)).astype(dtype) for pixels in expected]
    scale = learn_intensity_scale([*images, SCENE, SCENE / 255])
    for image, pixels in zip(images, expected, strict=True):
        assert np.array_equal(decode_image(image, scale=scale)[..., 0], pixels)


def test_hot_pixel_does_not_darken_the_other_images():
    image = GRAY.astype("u2") * 16
    image[0, 0] = 65535
    assert learn_intensity_scale([image]).white == 4095


def write_brightness_classes(root, seed, dtype="u2"):
    generator = np.random.default_rng(seed)
    for name, white in (("dark", 1000), ("medium", 16000), ("bright", 64000)):
        (root / name).mkdir(parents=True)
        for index in range(4):
            values = (white * generator.uniform(0.6, 1, (32, 32))).astype(dtype)
            tifffile.imwrite(root / name / f"{index}.tif", values)
    return root


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_saved_model_separates_high_depth_classes_by_brightness(encoder_config, tmp_path, dtype):
    train, test = (write_brightness_classes(tmp_path / str(seed), seed, dtype) for seed in (0, 1))
    Classifier(**encoder_config).fit(train).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.score(test) == 1
    assert float(heat_map(model, test / "dark/0.tif").image.mean()) == pytest.approx(800 / 65535, abs=0.002)
    dataset = open_dataset(train, split="all", photo_size=32)
    assert sorted(dataset.get_fingerprints()) == sorted(
        example.fingerprint for example in model.model_.support_set.examples
    )


def test_first_high_depth_examples_set_the_scale_except_in_version_1(request, model_file, tmp_path):
    data = write_brightness_classes(tmp_path / "data", 0)
    model = load(model_file).add(data / "medium/0.tif", "medium")
    assert model.model_.support_set.intensity_scale[:2] == (0, 16383)
    with pytest.warns(HandfulWarning, match="clipped"):
        model.add(data / "bright/0.tif", "bright")
    load(request.path.with_name("released") / "model-1.safetensors").add(data).save(tmp_path / "old")
    assert float(heat_map(load(tmp_path / "old"), data / "dark/0.tif").image.mean()) > 0.7


def test_workspace_widens_the_scale_when_brighter_classes_are_added(encoder_config, tmp_path):
    data = write_brightness_classes(tmp_path, 0)
    workspace = Workspace(load_encoder(*encoder_config.values()), make_head("hellinger"))
    for name in ("dark", "medium", "bright"):
        update = workspace.add_examples(sorted((data / name).iterdir()), name)
        assert (len(update.added), update.moved, update.clipping_warnings) == (4, {}, [])
    expected = Classifier(**encoder_config).fit(data).model_.support_set.examples
    assert {example.identity for example in workspace.get_model().support_set.examples} == {
        example.identity for example in expected
    }

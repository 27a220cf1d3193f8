import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_generation import RAMP, SCENE, encode_png
from PIL import Image, ImageOps

from handful.data.decoding import decode_image
from handful.errors import UnreadableImageError


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "gif", "avif", "heic", "mpo", "ppm"])
def test_every_format_decodes_to_the_image(tmp_path, suffix):
    Image.fromarray(SCENE).save(file := tmp_path / f"a.{suffix}")
    assert compute_mean_error(decode_image(file), SCENE) < 8


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored_pixels"),
    [(2, SCENE[:, ::-1]), (3, SCENE[::-1, ::-1]), (6, np.rot90(SCENE)), (8, np.rot90(SCENE, -1))],
)
def test_orientation_tag_is_applied_once(tmp_path, suffix, orientation, stored_pixels):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored_pixels).save(file := tmp_path / f"a.{suffix}", exif=exif)
    assert compute_mean_error(decode_image(file), SCENE) < 4
    with Image.open(file) as image:
        assert compute_mean_error(decode_image(image), SCENE) < 4


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [6, 10, 12, 14, 16])
def test_high_depth_gray_keeps_its_intensities(tmp_path, suffix, bits):
    Image.fromarray(np.rint(RAMP * (2**bits - 1)).astype(np.uint16)).save(file := tmp_path / f"a.{suffix}")
    assert compute_mean_error(decode_image(file)[..., 0], RAMP * 255) < 1


def test_low_signal_high_depth_image_is_stretched(tmp_path):
    Image.fromarray(np.array([[0, 10, 30]], np.uint16)).save(file := tmp_path / "a.tif")
    assert decode_image(file)[0, :, 0].tolist() == [0, 85, 255]


@pytest.mark.parametrize("bits", [12, 16])
def test_high_depth_color_keeps_its_intensities(tmp_path, bits):
    values = (SCENE / 255 * (2**bits - 1)).astype(">u2")
    (file := tmp_path / "a.png").write_bytes(encode_png(64, 48, 16, 2, [row.tobytes() for row in values]))
    assert compute_mean_error(decode_image(file), SCENE) < 1


def test_high_depth_gray_with_alpha_keeps_its_intensities(tmp_path):
    values = np.dstack([RAMP * 4095, np.full(RAMP.shape, 65535)]).astype(">u2")
    (file := tmp_path / "a.png").write_bytes(encode_png(64, 48, 16, 4, [row.tobytes() for row in values]))
    assert compute_mean_error(decode_image(file)[..., 0], RAMP * 255) < 1


@given(st.tuples(*[st.integers(0, 255)] * 3))
def test_transparent_color_has_no_effect(color):
    rgba_pixels = np.dstack([SCENE, np.full(RAMP.shape, 255, np.uint8)])
    rgba_pixels[:, :32] = (*color, 0)
    expected = SCENE.copy()
    expected[:, :32] = 255
    assert np.array_equal(decode_image(rgba_pixels, 16), decode_image(expected, 16))


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("P", "png"), ("1", "png"), ("CMYK", "jpg")])
def test_color_modes_are_converted_to_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(SCENE).convert(mode)
    image.save(file := tmp_path / f"a.{suffix}")
    assert compute_mean_error(decode_image(file), np.asarray(image.convert("RGB"))) < 3


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp"])
def test_first_frame_is_decoded(tmp_path, suffix):
    first = Image.fromarray(SCENE)
    first.save(file := tmp_path / f"a.{suffix}", save_all=True, append_images=[ImageOps.invert(first)])
    assert compute_mean_error(decode_image(file), SCENE) < 8


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(SCENE).save(file := tmp_path / "a.JPG", format="PNG")
    assert np.array_equal(decode_image(file), SCENE)


def test_reduced_jpeg_decoding_matches_full_decoding(tmp_path):
    Image.fromarray(SCENE).resize((3000, 2000)).save(file := tmp_path / "a.jpg")
    assert compute_mean_error(decode_image(file, 224), decode_image(decode_image(file), 224)) < 1


@given(st.integers(1, 300), st.integers(1, 300))
def test_any_shape_is_resized_to_a_square(width, height):
    assert np.array_equal(
        decode_image(Image.new("RGB", (width, height), (9, 8, 7)), 16), np.full((16, 16, 3), (9, 8, 7))
    )


@pytest.mark.parametrize("array", [SCENE, SCENE / 255, SCENE.transpose(2, 0, 1), SCENE.astype(np.int64)])
def test_array_layouts_and_dtypes_give_the_same_pixels(array):
    assert np.array_equal(decode_image(array), SCENE)


@pytest.mark.parametrize(
    "array", [SCENE.astype(float), SCENE / 255 - 0.5, np.zeros(5), np.full((8, 8), np.nan)]
)
def test_invalid_array_is_refused(array):
    with pytest.raises(UnreadableImageError, match="image 0"):
        decode_image(array)


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (encode_png(64, 48, 8, 2, [row.tobytes() for row in SCENE])[:200], "cut short"),
        (encode_png(13_000, 13_000, 8, 2, []), "150 megapixels"),
        (encode_png(90_000, 90_000, 8, 2, []), "150 megapixels"),
    ],
    ids=["empty", "text", "truncated", "large", "huge"],
)
def test_unreadable_file_is_reported_with_its_cause(tmp_path, contents, reason):
    (file := tmp_path / "bad.png").write_bytes(contents)
    with pytest.raises(UnreadableImageError, match=rf"bad\.png.*{reason}"):
        decode_image(file, 32)

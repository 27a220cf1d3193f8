"""A generated classification task that an untrained network cannot solve.

The class is a plaid in the luminance, with a random phase. The chrominance holds random plaids,
and each image has a random colour and brightness. Random filters respond mostly to those distractors.
"""

import numpy as np
from PIL import Image

IMAGE_SIZE = 16
# Each class's horizontal and vertical cycles per image. A shift or a flip leaves the class unchanged.
BASE_FREQUENCIES = [(x, y) for x in (0, 2, 4, 6) for y in (1, 3, 5, 7)]
NOVEL_FREQUENCIES = [(3, 2), (7, 2), (1, 4), (3, 6), (6, 6)]

_CLASS_AMPLITUDE, _MAX_DISTRACTOR_AMPLITUDE, _MAX_COLOR_OFFSET = 0.12, 0.17, 0.22
_CHROMINANCE_AXES = np.array([[1, -1, 0], [0, 1, -1], [-1, 0, 1]])


def generate_wave(frequency, generator):
    """Return `[IMAGE_SIZE]` values with a random phase and a mean square of 1."""
    angles = 2 * np.pi * (frequency * np.arange(IMAGE_SIZE) / IMAGE_SIZE + generator.random())
    return np.sqrt(2) * np.cos(angles) if frequency else np.ones(IMAGE_SIZE)


def generate_plaid(frequencies, generator):
    horizontal, vertical = (generate_wave(frequency, generator) for frequency in frequencies)
    return np.outer(vertical, horizontal)[:, :, None]


def generate_pattern_image(frequencies, generator):
    color = 0.5 + generator.uniform(-_MAX_COLOR_OFFSET, _MAX_COLOR_OFFSET, 3)
    pixels = color + _CLASS_AMPLITUDE * generate_plaid(frequencies, generator)
    for axis in _CHROMINANCE_AXES:
        distractor = generate_plaid(generator.integers(IMAGE_SIZE // 2, size=2), generator)
        pixels += generator.uniform(0, _MAX_DISTRACTOR_AMPLITUDE) * axis * distractor
    return Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8))


def write_pattern_dataset(root, class_frequencies, images_per_class, seed=0):
    """Write one directory of images for each class, and return `root`."""
    generator = np.random.default_rng(seed)
    for frequencies in class_frequencies:
        directory = root / "{}x{}".format(*frequencies)
        directory.mkdir(parents=True)
        for index in range(images_per_class):
            generate_pattern_image(frequencies, generator).save(directory / f"{index}.png")
    return root

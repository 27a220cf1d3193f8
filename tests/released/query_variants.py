"""Query images for the default encoder. The fixture generator and the test must derive identical pixels."""

import numpy as np
from PIL import Image

ENCODER_IMAGE_SIZE = 224
TINY_IMAGE_SIZE = 24
NOISE_STD = 0.15


def build_query_variants(query_directory):
    """Return each image as stored, downscaled and with Gaussian noise, as uint8 arrays by variant name."""
    random_state = np.random.RandomState(0)  # Unlike Generator, its stream is fixed across NumPy versions.
    variants = {"ordinary": [], "tiny": [], "noisy": []}
    for path in sorted(query_directory.glob("*/*.png")):
        with Image.open(path) as stored_image:
            image = stored_image.convert("RGB")
        upscaled = np.array(image.resize((ENCODER_IMAGE_SIZE,) * 2, Image.Resampling.BICUBIC))
        noisy = upscaled + random_state.normal(0, 255 * NOISE_STD, upscaled.shape)
        variants["ordinary"].append(np.array(image))
        variants["tiny"].append(np.array(image.resize((TINY_IMAGE_SIZE,) * 2, Image.Resampling.BOX)))
        variants["noisy"].append(noisy.round().clip(0, 255).astype(np.uint8))
    return variants

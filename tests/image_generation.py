"""Generated images and data sets for the tests."""

import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

COLORS = {
    "red": (220, 40, 40),
    "green": (40, 200, 60),
    "blue": (40, 60, 220),
    "yellow": (230, 220, 40),
    "black": (25, 25, 25),
    "white": (230, 230, 230),
}
RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))
SCENE = np.rint(np.stack([RAMP, RAMP[:, ::-1], np.tile(np.linspace(0, 1, 48)[:, None], 64)], 2) * 255).astype(
    "u1"
)


def generate_color_image(color, generator, size=40, std=20):
    coarse_pixels = np.clip(generator.normal(color, std, (4, 4, 3)), 0, 255).astype(np.uint8)
    return Image.fromarray(coarse_pixels).resize((size, size), Image.Resampling.BILINEAR)


def write_image_dataset(directory, class_sizes, seed=0, size=40, suffix="png"):
    """Write a directory for each class, in the colour of its name or else a random one."""
    generator = np.random.default_rng(seed)
    for name, count in class_sizes.items():
        color = COLORS.get(name) or generator.integers(20, 236, 3)
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            generate_color_image(color, generator, size).save(directory / name / f"{seed}-{index}.{suffix}")
    return directory


def list_files_and_labels(directory):
    paths = sorted(directory.glob("*/*.png"))
    return paths, [path.parent.name for path in paths]


def encode_png(width, height, bit_depth, color_type, rows):
    def encode_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", body)
        + encode_chunk(b"IEND", b"")
    )


def write_parquet(path, paths, labels, class_names):
    table = pa.table(
        {"image": [{"bytes": path.read_bytes(), "path": None} for path in paths], "label": labels}
    )
    features = {"image": {"_type": "Image"}, "label": {"names": class_names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=2)

"""The input directories of `commands.py`, generated from the practice tasks.

Usage: python benchmarks/command_inputs.py PRACTICE OUTPUT_DIRECTORY
"""

import itertools
import random
import sys
from collections.abc import Iterable
from pathlib import Path

from PIL import ExifTags, Image


def link_images(image_paths: Iterable[Path], directory: Path) -> None:
    directory.mkdir(parents=True)
    for index, path in enumerate(image_paths):
        (directory / f"{index}{path.suffix}").symlink_to(path.resolve())


def write_random_crops(
    image_paths: list[Path], count: int, directory: Path, generator: random.Random
) -> None:
    directory.mkdir(parents=True)
    for index in range(count):
        with Image.open(image_paths[index % len(image_paths)]) as image:
            left, top, right, bottom = (generator.uniform(0, 0.25) * length for length in image.size * 2)
            box = (left, top, image.width - right, image.height - bottom)
            image.convert("RGB").resize((256, 256), box=box).save(directory / f"{index}.jpg", quality=90)


def write_large_images(image_paths: list[Path], directory: Path, sensor_noise: Image.Image) -> None:
    """Write JPEGs with noise and an orientation tag, as a camera does. Smooth ones would decode faster."""
    directory.mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index, path in enumerate(image_paths):
        with Image.open(path) as image:
            rotated = image.convert("RGB").rotate(90, expand=True).resize(sensor_noise.size)
        Image.blend(rotated, sensor_noise, 0.1).save(directory / f"{index}.jpg", quality=92, exif=exif)


def generate_sensor_noise() -> Image.Image:
    return Image.effect_noise((4000, 3000), 40).convert("RGB")


def main(practice_directory: Path, root: Path) -> None:
    generator, sensor_noise = random.Random(0), generate_sensor_noise()
    class_directories = sorted((practice_directory / "grocery").glob("*/"))
    paths_by_class = [sorted(directory.iterdir()) for directory in class_directories]
    for index, paths in enumerate(paths_by_class[:10]):
        link_images(paths[:5], root / "10x5" / str(index))
        link_images(paths[5:10], root / "10x5-other" / str(index))
        write_large_images(paths[:5], root / "10x5-large" / str(index), sensor_noise)
    link_images(paths_by_class[10][:5], root / "1x5" / "new")
    link_images(paths_by_class[0][10:11], root / "1")

    all_paths = sorted(
        path for task in ("birds", "grocery") for path in (practice_directory / task).glob("*/*")
    )
    link_images(all_paths[:10], root / "10")
    for count in (5_000, 50_000):
        link_images(itertools.islice(itertools.cycle(all_paths), count), root / str(count))
    for index, path in enumerate(generator.sample(all_paths, 1000)):
        write_random_crops([path], 5, root / "1000x5" / str(index), generator)
        write_random_crops([path], 2, root / "1000x2-other" / str(index), generator)
    for index, paths in enumerate(paths_by_class[:2]):
        write_random_crops(paths, 2000, root / "2x2000" / str(index), generator)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""The five benchmarks: their official classes, sizes and sources."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from handful._utils.filesystem import lock_file, wrap_cache_errors
from handful.data.splits import SPLITS
from handful.errors import HandfulError


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str


@dataclass(frozen=True)
class Benchmark:
    name: str
    # The image size in pixels. None for images of many sizes, which are read at the encoder's.
    size: int | None
    # Matches the names of archives that may contain it.
    archive_pattern: str
    per_class: int | None = None
    # The image count of each split, where classes differ in size.
    split_sizes: tuple[int, int, int] | None = None
    min_class_size: int = 1
    download: Download | None = None

    def list_classes(self, split: str) -> list[str]:
        if split == "all":
            return [name for split_name in SPLITS for name in self.list_classes(split_name)]
        return (files(__package__) / "splits" / self.name / f"{split}.txt").read_text("utf-8").split()

    @cached_property
    def all_classes(self) -> frozenset[str]:
        return frozenset(self.list_classes("all"))

    def count_images(self, split: str) -> int:
        if self.split_sizes is None:
            return (self.per_class or 0) * len(self.list_classes(split))
        return sum(self.split_sizes) if split == "all" else self.split_sizes[SPLITS.index(split)]


_CIFAR = Download(
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"
)
_CUB = Download(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "md5:97eceeb196236b17998738112f37df78",
)
_CIFAR_ARCHIVES = r"cifar.?(100|fs)|fc.?100"
_IMAGENET_ARCHIVES = r"ilsvrc.*train"

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("cifar-fs", 32, _CIFAR_ARCHIVES, per_class=600, download=_CIFAR),
        Benchmark("fc100", 32, _CIFAR_ARCHIVES, per_class=600, download=_CIFAR),
        Benchmark("mini-imagenet", 84, rf"mini.?imagenet|^images\.|{_IMAGENET_ARCHIVES}", per_class=600),
        Benchmark(
            "tiered-imagenet",
            84,
            rf"tiered|{_IMAGENET_ARCHIVES}",
            split_sizes=(448_695, 124_261, 206_209),
            min_class_size=732,
        ),
        Benchmark("cub", None, r"cub.?200", split_sizes=(5885, 2950, 2953), min_class_size=41, download=_CUB),
    )
}


def find_benchmark(name: str) -> Benchmark | None:
    """Return the benchmark under any common spelling, such as `miniImageNet` or `CIFAR_FS`."""
    benchmarks = {_normalize_name(key): benchmark for key, benchmark in BENCHMARKS.items()}
    return benchmarks.get(_normalize_name(name))


def download_archive(download: Download, directory: Path) -> Path:
    """Return the archive, downloaded into `directory` unless a copy with the expected checksum is there."""
    import pooch

    path = directory / download.url.rpartition("/")[2]
    # One process downloads the archive while the others wait.
    with wrap_cache_errors(), nullcontext() if path.exists() else lock_file(path):
        try:
            return Path(pooch.retrieve(download.url, download.checksum, path.name, directory))
        except (OSError, ValueError) as error:
            cause = "the checksum does not match" if type(error) is ValueError else type(error).__name__
            raise HandfulError(
                f"Cannot download {download.url} ({cause}). Put the file at {path}, or pass `root`."
            ) from error


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())

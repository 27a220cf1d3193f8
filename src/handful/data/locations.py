"""An index from pixel fingerprints to files, in the cache. A model file holds neither images nor paths."""

import os
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from handful._utils.filesystem import get_cache_directory
from handful.data.decoding import ImageInput, ImageLocation, compute_fingerprint, decode_image
from handful.data.intensity import IntensityScale
from handful.data.sources import read_unlabelled_images
from handful.errors import HandfulError


def record_locations(locations: Mapping[str, ImageLocation]) -> None:
    """Store `locations` by fingerprint. A failed write is ignored, since only thumbnails need them."""
    rows = [(key, os.fsencode(path.absolute()), row_index) for key, (path, row_index) in locations.items()]
    with suppress(OSError, sqlite3.Error), closing(_open_index()) as index, index:
        index.executemany("INSERT OR REPLACE INTO locations VALUES (?, ?, ?)", rows)


def find_image(
    fingerprint: str, size: int, scale: IntensityScale | None, location: ImageLocation | None = None
) -> ImageInput | None:
    """Return the image at `location` or at its recorded one, if its pixels are unchanged."""
    locations = [location] if location else []
    with suppress(OSError, sqlite3.Error), closing(_open_index()) as index:
        rows = index.execute("SELECT path, row_index FROM locations WHERE fingerprint = ?", [fingerprint])
        locations += [ImageLocation(Path(os.fsdecode(path)), row_index) for path, row_index in rows]
    for path, row_index in locations:
        with suppress(HandfulError, OSError, IndexError):
            image = path if row_index is None else read_unlabelled_images(path).images[row_index]
            if compute_fingerprint(decode_image(image, size, scale=scale)) == fingerprint:
                return image
    return None


def _open_index() -> sqlite3.Connection:
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    index = sqlite3.connect(get_cache_directory() / "examples.sqlite")
    index.execute(
        "CREATE TABLE IF NOT EXISTS locations (fingerprint TEXT PRIMARY KEY, path BLOB, row_index INT)"
    )
    return index

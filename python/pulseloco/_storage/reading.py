"""Reads a small file for Python's own use, where the C library would read it."""

import time
from pathlib import Path

from pulseloco._native.errors import FileError
from pulseloco._storage import errors, stores, urls


def read(location: str) -> bytes | None:
    """Given a path, or a URL below one that `register` has returned. None if nothing is there."""
    if not urls.is_url(location):
        return Path(location).read_bytes() if Path(location).exists() else None
    place, name = stores._find(location)
    for pause in 0, 0.5, 1, 2, 4, 8:
        time.sleep(pause)
        try:
            return bytes(place.clients.client(retries=False).get(name).bytes())
        except FileNotFoundError:
            return None
        except Exception as error:
            cause = errors.describe(error, place.clients.secrets)
    raise FileError(f"cannot read {location}: {cause}")  # with no link to obstore's exception

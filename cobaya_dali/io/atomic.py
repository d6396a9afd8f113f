"""Write files atomically, so that a reader sees either the old content or all of the new."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cobaya_dali.errors import ForecastError


@contextmanager
def translate_write_errors(path: str | Path) -> Iterator[None]:
    """Convert an OSError in the block to a ForecastError about writing `path`."""
    try:
        yield
    except OSError as error:
        raise ForecastError(
            f"Could not write {error.filename2 or path}: {error.strerror or error}. Fix that and "
            "run again: cached theory evaluations are not repeated."
        ) from error


@contextmanager
def open_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a stream to a temporary file, which replaces `path` if the block succeeds."""
    path = Path(path).expanduser()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as stream:
                yield stream
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write `text` to a UTF-8 file, replacing it atomically."""
    with open_atomically(path) as stream:
        stream.write(text.encode())

"""Writes a file completely or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces `path` with `data`. After an error or an interrupt, an earlier file is as it was."""
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(data)  # /dev/null or a pipe: renaming over it would destroy it.
        return
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_or_raise(path: str | os.PathLike[str], data: bytes, failure: type[Exception]) -> None:
    """`write_atomically`, with the kind of error that the caller documents."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise failure(f"cannot write '{path}': {error.strerror or error}") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield partial
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)

"""The file that `Runnable.save` writes: a zip archive, whose comment is a checksum of all before it."""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

from layout_passes.pipelines.files import write_atomically
from layout_passes.pipelines.source import Source
from layout_passes.simulator.errors import RunError
from layout_passes.simulator.program import Program

FORMAT_VERSION = 1
_ZIP_MAGIC = b"PK\x03\x04"
_CHECKSUM_LENGTH = 64


class Saved(NamedTuple):
    vmfb: bytes
    program: Program
    source: Source
    driver: str
    input_flags: tuple[str, ...]


def _sealed(data: bytes) -> bytes:
    """`data` with the checksum of the rest in place of its end. Zip's own checksums leave the headers out."""
    body = data[:-_CHECKSUM_LENGTH]
    return body + hashlib.sha256(body).hexdigest().encode()


def write_saved(path: str | os.PathLike[str], saved: Saved) -> None:
    stored = {
        "version": FORMAT_VERSION,
        "has_checksum": True,  # The files of release 0.1 have none.
        "source_name": saved.source.name,
        "driver": saved.driver,
        "input_flags": saved.input_flags,
        "program": saved.program.to_json(),
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("program.json", json.dumps(stored))
        archive.writestr("module.vmfb", saved.vmfb)
        archive.writestr("source.mlir", saved.source.data)
        archive.comment = bytes(_CHECKSUM_LENGTH)
    try:
        write_atomically(path, _sealed(data.getvalue()))
    except OSError as error:
        raise RunError(f"cannot write '{path}': {error.strerror or error}") from None


def looks_saved(path: str) -> bool:
    """Whether either end of a file is a zip archive's, so that a damaged one is not taken for MLIR."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as stream:
        start = stream.read(len(_ZIP_MAGIC))
        return bool(start) and (_ZIP_MAGIC.startswith(start) or zipfile.is_zipfile(stream))


def read_saved(path: str | os.PathLike[str]) -> Saved:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise RunError(f"cannot read '{path}': {error.strerror or error}") from None
    try:
        return _unpacked(data, path)
    except RunError:
        raise
    except Exception:  # zipfile and its decompressors raise a dozen types.
        raise RunError(f"'{path}' is damaged, or is not a saved program; compile it again") from None


def _unpacked(data: bytes, path: str | os.PathLike[str]) -> Saved:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "module.fb" in archive.namelist():
            raise RunError(
                f"'{path}' is a vmfb, which lacks what the simulator and the reference need; give "
                "the MLIR, or a file from layout-run --save, or run it with iree-run-module"
            )
        stored = json.loads(archive.read("program.json"))
        if stored["version"] != FORMAT_VERSION:
            raise RunError(
                f"'{path}' is in version {stored['version']} of the format, and this release reads "
                f"version {FORMAT_VERSION}; compile it again"
            )
        if stored.get("has_checksum") and _sealed(data) != data:
            raise zipfile.BadZipFile
        return Saved(
            archive.read("module.vmfb"),
            Program.from_json(stored["program"]),
            Source(stored["source_name"], archive.read("source.mlir")),
            stored["driver"],
            tuple(stored["input_flags"]),
        )

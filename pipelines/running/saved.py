"""The file that `Runnable.save` writes."""

from __future__ import annotations

import io
import json
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

from layout_passes.host.code import HostProgram
from layout_passes.host.errors import RunError
from layout_passes.pipelines.files import write_or_raise
from layout_passes.pipelines.runtime.archives import TUNING_INDEX, is_intact, sealed_archive
from layout_passes.pipelines.runtime.readers import DeviceTexts
from layout_passes.pipelines.source import Source

FORMAT_VERSION = 1
_ZIP_MAGIC = b"PK\x03\x04"


class Saved(NamedTuple):
    vmfb: bytes
    host: HostProgram
    texts: DeviceTexts
    source: Source
    driver: str
    input_flags: tuple[str, ...]


def write_saved(path: str | os.PathLike[str], saved: Saved) -> None:
    stored = {
        "version": FORMAT_VERSION,
        "has_checksum": True,  # The files of release 0.1 have none.
        "source_name": saved.source.name,
        "driver": saved.driver,
        "input_flags": saved.input_flags,
        "program": {"host": saved.host.to_json(), "modules": saved.texts},
    }
    members: dict[str, str | bytes] = {
        "program.json": json.dumps(stored),
        "module.vmfb": saved.vmfb,
        "source.mlir": saved.source.data,
    }
    write_or_raise(path, sealed_archive(members, compression_level=1), RunError)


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
        if TUNING_INDEX in archive.namelist():
            raise RunError(f"'{path}' holds the candidates of layout-tune --save; give it to layout-tune")
        stored = json.loads(archive.read("program.json"))
        if stored["version"] != FORMAT_VERSION:
            raise RunError(
                f"'{path}' is in version {stored['version']} of the format, and this release reads "
                f"version {FORMAT_VERSION}; compile it again"
            )
        if stored.get("has_checksum") and not is_intact(data):
            raise zipfile.BadZipFile
        return Saved(
            archive.read("module.vmfb"),
            HostProgram.from_json(stored["program"]["host"]),
            stored["program"]["modules"],
            Source(stored["source_name"], archive.read("source.mlir")),
            stored["driver"],
            tuple(stored["input_flags"]),
        )

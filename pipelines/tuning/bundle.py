"""All that timing needs, as compiling leaves it, and the file of `--save`. Field names are the format's."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from layout_passes.diagnostics import LayoutError
from layout_passes.dialect.products import name_before_sm_90a
from layout_passes.dialect.records import from_plain, to_plain
from layout_passes.host.elements import Array
from layout_passes.host.errors import RunError
from layout_passes.pipelines.files import write_atomically, write_or_raise
from layout_passes.pipelines.runtime.archives import TUNING_INDEX, is_intact, sealed_archive
from layout_passes.pipelines.tuning.recording import Command, Recording
from layout_passes.planning.plan_file import read_plans

FORMAT, VERSION = "layout-passes-tuning", 2  # In version 1, the targets h100 and h200 were sm_80.
IREE = "IREE"
"""The label of IREE's own kernel."""
NOT_COMPILED = "not compiled: the budget ended"
OTHER_DISPATCHES = "it is part of other dispatches, so only the whole program compares"


@dataclass(frozen=True)
class Store:
    """A folder of inputs, code objects and plan files, by hash, so that what compiles share is kept once."""

    folder: Path

    def add(self, data: bytes | Array) -> str:
        view = memoryview(data)  # type: ignore[arg-type]
        key = hashlib.sha256(view).hexdigest()
        if not self.path(key).exists():
            write_atomically(self.path(key), bytes(view))
        return key

    def path(self, key: str) -> Path:
        return self.folder / key

    def read(self, key: str) -> Array:
        return np.fromfile(self.path(key), np.uint8)


@dataclass(frozen=True)
class Contender:
    """One way to compile a kernel."""

    label: str
    description: str = ""
    plans: str = ""
    """The key of the plan file that it was compiled with. IREE's kernel has none."""
    launches: tuple[Command, ...] = ()
    obstacle: str = ""
    """Why it has no launches."""


@dataclass(frozen=True)
class Kernel:
    name: str
    default: Contender
    """What a compile without tuning gives. Its launches are in the default recording."""
    others: tuple[Contender, ...]


@dataclass(frozen=True)
class Expected:
    """What a result must be. Where the reference gave nothing, `contents` is empty."""

    element: str
    tolerance: float
    contents: str = ""


@dataclass(frozen=True)
class Bundle:
    source: str
    target: str
    flags: tuple[str, ...]
    """Those with which `layout-compile` gives these kernels, less `--plan`."""
    default: Recording
    plans: str
    """The key of the default's plan file."""
    kernels: tuple[Kernel, ...]
    expected: tuple[Expected, ...]
    caveats: tuple[str, ...]
    """What the reference does not show, or why there is none."""
    iree: Recording | None = None
    """The whole program with `--configs=iree`, if that compiles and the default has planned kernels."""


def save(path: str, bundle: Bundle, store: Store) -> None:
    index = json.dumps({"format": FORMAT, "version": VERSION, "bundle": to_plain(bundle)})
    files = {file.name: file.read_bytes() for file in store.folder.iterdir()}
    write_or_raise(path, sealed_archive({TUNING_INDEX: index, **files}, compression_level=1), RunError)


def load(path: str, store: Store) -> Bundle:
    """Fills the store. Raises RunError."""
    data = Path(path).read_bytes()
    unusable = RunError("it is damaged, or is not from `layout-tune --save`; give the MLIR, or save it again")
    if not is_intact(data):
        raise unusable
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            index = json.loads(archive.read(TUNING_INDEX))
            if index["format"] != FORMAT or index["version"] not in range(1, VERSION + 1):
                raise RunError(
                    f"it is in version {index['version']} of the format {index['format']}, and this release "
                    f"reads versions 1 to {VERSION} of {FORMAT}; save it again with this release"
                )
            bundle: Bundle = from_plain(Bundle, index["bundle"], TUNING_INDEX)
            archive.extractall(store.folder)
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError):
        raise unusable from None
    try:
        read_plans(store.path(bundle.plans))  # They have a version too, which must not show only at the end.
    except LayoutError:
        raise RunError("this release cannot read its plans; use the same one on both machines") from None
    return replace(bundle, target=name_before_sm_90a(bundle.target)) if index["version"] == 1 else bundle

"""A compiled variant as plain data, and how plans and the cache store it. Field names are the format's."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from layout_passes import __version__
from layout_passes.host.code import HostProgram
from layout_passes.pipelines.attention.variant import Variant
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.options import CompileOptions
from layout_passes.pipelines.runtime.archives import is_intact, sealed_archive
from layout_passes.pipelines.runtime.cache import Cache, iree_release
from layout_passes.pipelines.runtime.launches import EntryPoint, LaunchFormulas
from layout_passes.pipelines.runtime.readers import device_texts

if TYPE_CHECKING:
    from layout_passes.pipelines.runtime.simulated import Program

FORMAT_VERSION = 5


class Unreadable(Exception):
    """The text says what is wrong with the file, as in "is damaged"."""


@dataclass(frozen=True, eq=False)
class Compiled:
    variant: Variant
    target: str
    engine: str
    compiler_version: str
    warnings: list[str]
    schedule: LaunchFormulas = field(repr=False)
    kernels: Mapping[str, EntryPoint] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)
    """The code objects, and the LLVM IR and assembly that the simulator reads."""
    reads_low_bit: bool = False
    """Whether it sees only the lowest bit of a boolean mask's bytes, as in version 1 of the format."""

    @cached_property
    def simulated(self) -> Program:
        with NO_FORK:
            from layout_passes.pipelines.runtime.simulated import load_program

        return load_program(HostProgram(), device_texts(self.files, self.kernels))


def pack(header: Mapping[str, Any], programs: Sequence[Compiled]) -> bytes:
    listed = [asdict(program) | {"files": list(program.files)} for program in programs]
    index = json.dumps({"version": FORMAT_VERSION, **header, "programs": listed})
    files = {
        f"{n}/{name}": data for n, program in enumerate(programs) for name, data in program.files.items()
    }
    return sealed_archive({"plan.json": index, **files})


def unpack(data: bytes) -> tuple[dict[str, Any], list[Compiled]]:
    """The header and the programs. Raises Unreadable."""
    if not is_intact(data):
        raise Unreadable("is damaged, or is not an attention plan")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            header = json.loads(archive.read("plan.json"))
            if header["version"] not in range(1, FORMAT_VERSION + 1):
                raise Unreadable(
                    f"is in version {header['version']} of the format, "
                    f"and this release reads up to {FORMAT_VERSION}"
                )
            return header, [_program(archive, *numbered) for numbered in enumerate(header.pop("programs"))]
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError):
        raise Unreadable("is not an attention plan") from None


def _program(archive: zipfile.ZipFile, number: int, stored: dict[str, Any]) -> Compiled:
    parts: dict[str, Any] = {
        "variant": Variant.from_json(stored["variant"]),
        "schedule": LaunchFormulas.from_json(stored["schedule"]),
        "kernels": {name: EntryPoint(**kernel) for name, kernel in stored["kernels"].items()},
        "files": {name: archive.read(f"{number}/{name}") for name in stored["files"]},
    }
    mask = parts["variant"].mask
    parts["reads_low_bit"] = stored.get("reads_low_bit", mask is not None and mask.type == "i8")
    return Compiled(**stored | parts)


def key_of(variant: Variant, engine: str | None, options: CompileOptions) -> str:
    parts = {
        "variant": asdict(variant),
        "engine": engine,
        "options": [options.target, options.intrinsic, options.iree_flags, sorted(options.disabled_passes)],
        "versions": [FORMAT_VERSION, __version__, iree_release()],
    }
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


class PlanCache(Cache[Compiled]):
    def encode(self, key: str, program: Compiled) -> bytes:
        return pack({"key": key}, [program])

    def decode(self, key: str, data: bytes) -> Compiled | None:
        try:
            header, programs = unpack(data)
        except Unreadable:
            return None
        return programs[0] if header.get("key") == key else None

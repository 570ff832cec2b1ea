"""A compiled variant as plain data, and the file that plans and cache entries are stored in."""

from __future__ import annotations

import encodings.cp437  # noqa: F401  zipfile would import it late, which a fork could interrupt.
import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from layout_passes.pipelines.attention.schedule import Schedule
from layout_passes.pipelines.attention.variant import Variant
from layout_passes.pipelines.forks import NO_FORK

if TYPE_CHECKING:
    from layout_passes.simulator.program import Program

FORMAT_VERSION = 2
_DIGEST_DIGITS = 64


class Unreadable(Exception):
    """The text says what is wrong with the file, as in "is damaged"."""


@dataclass(frozen=True)
class Kernel:
    """`image` names its code object, and `shared_bytes` is what the launch must ask for."""

    image: str
    block: list[int]
    shared_bytes: int
    takes_any_grid: bool = False
    """Whether it loops over its work in steps of the grid's size, so that fewer workgroups do all of it."""


@dataclass(frozen=True, eq=False)
class Compiled:
    variant: Variant
    target: str
    engine: str
    compiler_version: str
    warnings: list[str]
    schedule: Schedule = field(repr=False)
    kernels: Mapping[str, Kernel] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)
    """The code objects, and for AMD targets the LLVM IR and assembly that the simulator reads."""
    reads_low_bit: bool = False
    """Whether it sees only the lowest bit of a boolean mask's bytes, as in version 1 of the format."""

    @cached_property
    def simulated(self) -> Program:
        with NO_FORK:
            from layout_passes.simulator.host.code import HostProgram
            from layout_passes.simulator.program import DeviceModule, Program

        stems = {kernel.image.removesuffix(".hsaco") for kernel in self.kernels.values()}
        texts = ([self.files[stem + end].decode() for end in (".optimized.ll", ".rocmasm")] for stem in stems)
        return Program(HostProgram(), (DeviceModule(*pair) for pair in texts))


def pack(header: Mapping[str, Any], programs: Sequence[Compiled]) -> bytes:
    """A zip file of JSON and code objects, whose comment is the SHA-256 of all that comes before it."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        listed = [asdict(program) | {"files": list(program.files)} for program in programs]
        archive.writestr("plan.json", json.dumps({"version": FORMAT_VERSION, **header, "programs": listed}))
        for number, program in enumerate(programs):
            for name, contents in program.files.items():
                archive.writestr(f"{number}/{name}", contents)
        archive.comment = bytes(_DIGEST_DIGITS)
    body = data.getvalue()[:-_DIGEST_DIGITS]
    return body + hashlib.sha256(body).hexdigest().encode()


def unpack(data: bytes) -> tuple[dict[str, Any], list[Compiled]]:
    """The header and the programs. Raises Unreadable."""
    if hashlib.sha256(data[:-_DIGEST_DIGITS]).hexdigest().encode() != data[-_DIGEST_DIGITS:]:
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
        "schedule": Schedule.from_json(stored["schedule"]),
        "kernels": {name: Kernel(**kernel) for name, kernel in stored["kernels"].items()},
        "files": {name: archive.read(f"{number}/{name}") for name in stored["files"]},
    }
    mask = parts["variant"].mask
    parts["reads_low_bit"] = stored.get("reads_low_bit", mask is not None and mask.type == "i8")
    return Compiled(**stored | parts)

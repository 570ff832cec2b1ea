"""Plans as JSON that a person can edit.

A file holds a plan's tiling, and the transfers and schedule that follow from it. Someone who edits only the
tiling wants those derived again, so `checksums` records both halves as they were written.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.products import architectures_run_by
from layout_passes.dialect.records import MalformedRecord, from_plain, to_plain
from layout_passes.planning.plan import Plan
from layout_passes.planning.problem import PRODUCT_DIMS

__all__ = ["PlanFile", "format_plans", "plan_to_json", "read_plans"]

# Each version added keys, whose defaults mean what the one before did.
FORMAT, VERSION = "layout-passes-plan", 5
_SINCE_CHECKSUMS = {"pipelined": False, "ping_pong": False, "staggered": False, "fold": 1}
_SINCE_CHECKSUMS |= {"producers": 0, "persistent": False, "panelled": False}
_SINCE_CHECKSUMS |= {"producer_registers": 0, "stage_inputs": False, "swapped": False, "page": 0}
_REFORMED_VERSION = 4
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class PlanFile:
    """`plans` are by kernel name and architecture.

    The count of units decides how a decode's keys and a matmul's sums are split, and so which kernels there
    are to name. `units` is the count that the file was planned for, or 0 if it names none.

    `has_old_kernels` says that it names the kernels that were formed before version 4: attention that is
    spelt out was not fused, `pin-score-indices` gave each elementwise op a kernel, and no dispatches were
    merged or split.
    """

    plans: Mapping[tuple[str, str], Plan] = field(default_factory=dict)
    units: int = 0
    has_old_kernels: bool = False

    def plan_for(self, kernel: str, arch: str) -> Plan | None:
        """The plan for that architecture, or else for one that it extends, as sm_90a does sm_80."""
        keys = ((kernel, each) for each in architectures_run_by(arch))
        return next((self.plans[key] for key in keys if key in self.plans), None)


@dataclass(frozen=True)
class _Checksums:
    tiling: str
    movement: str

    @classmethod
    def of(cls, plan: Plan) -> _Checksums:
        halves = _tiling_of(plan), (plan.transfers, plan.schedule)
        plain = (json.loads(json.dumps(to_plain(half)), object_hook=_as_in_version_2) for half in halves)
        texts = (json.dumps(half, sort_keys=True) for half in plain)
        return cls(*(f"{zlib.crc32(text.encode()):08x}" for text in texts))


def _as_in_version_2(record: dict[str, Any]) -> dict[str, Any]:
    """Less the later keys that have their defaults, so that a checksum from then still holds."""
    return {key: value for key, value in record.items() if (key, value) not in _SINCE_CHECKSUMS.items()}


@dataclass(frozen=True)
class _Entry:
    name: str
    target: str
    plan: Plan
    units: Annotated[int, 0, 1 << 31] = 0  # 0 stands for those of the architecture's record.
    checksums: _Checksums | None = None

    def as_meant(self) -> Plan:
        now, then = _Checksums.of(self.plan), self.checksums
        is_stale = then is not None and now.tiling != then.tiling and now.movement == then.movement
        return _yielding_to_older_keys(_tiling_of(self.plan) if is_stale else self.plan)


def _yielding_to_older_keys(plan: Plan) -> Plan:
    """A script that edits emitted plans may know nothing of `pipelined` and `ping_pong`."""
    if plan.pipelined and (plan.buffers < 2 or not plan.promote):
        return replace(plan, pipelined=False, ping_pong=False, buffers=min(plan.buffers, 2))
    return replace(plan, ping_pong=False) if plan.subgroups == 1 else plan


@dataclass(frozen=True)
class _Document:
    format: str
    version: int
    kernels: tuple[_Entry, ...]
    old_kernels: bool = False


def _tiling_of(plan: Plan) -> Plan:
    return replace(plan, transfers=(), schedule=None)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    fields: dict[str, Any] = to_plain(plan)
    return {key: value for key, value in fields.items() if key != "steps" or value}


def format_plans(
    plans: Iterable[tuple[str, Hardware, Plan]], units: int = 0, old_kernels: bool = False
) -> str:
    """The text of a plan file, from each kernel's name, GPU and plan.

    `units` and `old_kernels` are those of a plan file that the compile followed, as they formed its kernels.
    """
    kernels = []
    for name, hardware, plan in plans:
        entry: dict[str, Any] = {"name": name, "target": hardware.arch}
        if (count := units or hardware.units) != HARDWARE[hardware.arch].units:
            entry["units"] = count
        kernels.append(entry | {"plan": plan_to_json(plan), "checksums": to_plain(_Checksums.of(plan))})
    header = {"format": FORMAT, "version": VERSION} | ({"old_kernels": True} if old_kernels else {})
    return json.dumps(header | {"kernels": kernels}, indent=2) + "\n"


def read_plans(path: str | os.PathLike[str]) -> PlanFile:
    """Raises LayoutError, with every mistake of form."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it has more than {_MOST_BYTES >> 20} MiB")
        return _plans_in(json.loads(data, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        message = f"a plan file is JSON, but this is not: {error.msg}; --emit-plan writes one"
        raise LayoutError([Diagnostic("error", name, error.lineno, error.colno, message)]) from None
    except MalformedRecord as error:
        mistakes = [mistake.removeprefix("the file.") for mistake in error.args]
    except OSError as error:
        mistakes = [f"cannot read the plan file: {error.strerror}"]
    except (UnicodeDecodeError, RecursionError):
        mistakes = ["a plan file is a little JSON text, and this is not; --emit-plan writes one"]
    except ValueError as error:
        mistakes = [f"cannot read the plan file: {error}"]
    raise LayoutError(Diagnostic.in_file(name, mistake) for mistake in mistakes)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"'{next(n for n in names if names.count(n) > 1)}' is given twice; keep one")
    return dict(pairs)


def _plans_in(document: Any) -> PlanFile:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise MalformedRecord(
            f'this is no plan file, as it lacks "format": "{FORMAT}"; --emit-plan writes one'
        )
    if document.get("version") not in range(1, VERSION + 1):
        raise MalformedRecord(
            f"the plan file has version {json.dumps(document.get('version'))}, but this release reads "
            f"versions 1 to {VERSION}; upgrade layout-passes, or write the plan again with --emit-plan"
        )
    plans, units, parsed = {}, 0, from_plain(_Document, document, "the file")
    targets = {entry.target for entry in parsed.kernels}
    for number, entry in enumerate(parsed.kernels):
        if (entry.name, entry.target) in plans:
            raise MalformedRecord(
                f"kernels[{number}] is a second plan for kernel '{entry.name}' on {entry.target}; keep one"
            )
        plans[entry.name, entry.target] = entry.as_meant()
        # One count serves the whole file, so a matmul's is taken only if that is for one GPU.
        has_say = len(entry.plan.tiles) > PRODUCT_DIMS or len(targets) == 1
        if not units and has_say and entry.target in HARDWARE:
            units = entry.units or HARDWARE[entry.target].units
    return PlanFile(plans, units, bool(plans) and (parsed.old_kernels or parsed.version < _REFORMED_VERSION))

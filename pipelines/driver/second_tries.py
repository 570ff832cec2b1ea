"""Compiles again where a try shows what no estimate can: that a kernel spills, or its config fails."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgpack

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.driver.failures import KernelFailure
from layout_passes.pipelines.driver.kernel_names import is_version_of
from layout_passes.pipelines.driver.messages import Finished, FusionLimit, Lessons, MergeLimit, Request
from layout_passes.pipelines.driver.supervisor import Listener, run_worker

_MOST_TRIES = 4
_FEWEST_SPARE = 16
# An ELF note is the sizes of its owner's name and of its data, its type, that name, and the data.
_METADATA_NOTE = struct.pack("<I", 32) + b"AMDGPU\0\0"  # NT_AMDGPU_METADATA, whose data is MessagePack.


def kernel_metadata(program: bytes) -> Iterator[dict[str, Any]]:
    """What each AMD code object in a compiled program says of each of its kernels, such as `.vgpr_count`."""
    position = 0
    while (position := program.find(_METADATA_NOTE, position)) >= 0:
        (size,) = struct.unpack_from("<I", program, position - 4)
        position += len(_METADATA_NOTE)
        with suppress(ValueError, KeyError, TypeError):  # A weight may hold the same twelve bytes.
            metadata = msgpack.unpackb(program[position : position + size], unicode_errors="replace")
            yield from metadata["amdhsa.kernels"]


def spilled_registers(output: bytes) -> dict[str, int]:
    """For each AMD kernel in a compiled program that spills, how many vector registers it does."""
    counts = {kernel[".name"]: kernel[".vgpr_spill_count"] for kernel in kernel_metadata(output)}
    return {name: count for name, count in counts.items() if count}


def run_until_settled(request: Request, listener: Listener) -> tuple[Finished, tuple[Diagnostic, ...]]:
    """`run_worker`, repeated with what each try taught. If a try fails, the one before stands."""
    if request.options.configs != "auto":
        return run_worker(request, listener)
    request, finished, warnings = _run_past_failures(request, listener)
    for _ in range(_MOST_TRIES - 1):
        lessons = _learn_from_spills(
            request.lessons, finished, spilled_registers(request.output.read_bytes())
        )
        if lessons == request.lessons:
            break
        try:
            finished, warnings = run_worker(replace(request, lessons=lessons), listener)
        except LayoutError:
            # The failed try has left its own dumps, and the simulator runs those.
            finished, warnings = run_worker(request, listener)
            break
        request = replace(request, lessons=lessons)
    spills = spilled_registers(request.output.read_bytes())
    ours = [k.name for k in finished.kernels if k.planning is not None and k.name in spills]
    message = "kernel '{}' spills {} registers; a plan with smaller tiles avoids that (--emit-plan, --plan)"
    return finished, (
        *warnings,
        *(Diagnostic("warning", request.source_name, 0, 0, message.format(n, spills[n])) for n in ours),
    )


def _run_past_failures(
    request: Request, listener: Listener
) -> tuple[Request, Finished, tuple[Diagnostic, ...]]:
    """This ends: a kernel is taken over once, and fusing and merging are each given up once."""
    while True:
        try:
            return request, *run_worker(request, listener)
        except KernelFailure as failure:
            taken = {**request.lessons.taken_over, **dict.fromkeys(failure.kernels, "IREE fails on it")}
            request = replace(request, lessons=replace(request.lessons, taken_over=taken))
        except LayoutError as failure:
            known = request.lessons
            merge = next((each for each in failure.diagnostics if isinstance(each, MergeLimit)), None)
            fusion = next((each for each in failure.diagnostics if isinstance(each, FusionLimit)), None)
            # The kernels will have other names, so all else that was learnt goes.
            if merge is not None and known.merge_limit is None:
                lessons = Lessons(fusion_limit=known.fusion_limit, merge_limit=merge)
            elif fusion is not None and known.fusion_limit is None:
                lessons = Lessons(fusion_limit=fusion, merge_limit=known.merge_limit)
            else:
                raise
            request = replace(request, lessons=lessons)


def _learn_from_spills(lessons: Lessons, finished: Finished, spills: dict[str, int]) -> Lessons:
    taken, spare = dict(lessons.taken_over), dict(lessons.spare_registers)
    for kernel in (kernel for kernel in finished.kernels if kernel.name in spills):
        count = spills[kernel.name]
        if kernel.planning is None:
            offered = (name for name in finished.offered if is_version_of(kernel.name, name))
            taken |= dict.fromkeys(offered, f"IREE's config for it spills {count} registers")
        elif not kernel.planning.is_given:
            # Enough to rule this plan out, and those that need nearly as much.
            spare[kernel.name] = kernel.planning.decision.headroom + max(_FEWEST_SPARE, min(count, 64))
    return replace(lessons, taken_over=taken, spare_registers=spare)

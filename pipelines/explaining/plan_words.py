"""The words and tables about a plan: how the work is divided, split keys, and the runners-up."""

from __future__ import annotations

from collections.abc import Iterable

from layout_passes.dialect.hardware import HARDWARE
from layout_passes.pipelines.explaining.model import (
    CandidateReport,
    KernelReport,
    RoleReport,
    Split,
    TiledSize,
    WorkDivision,
)
from layout_passes.pipelines.explaining.outline import Table, count, shared_words
from layout_passes.planning.limits import FEWEST_WARPGROUP_ROWS
from layout_passes.planning.plan import Transfer
from layout_passes.planning.problem import ROWS, STREAM
from layout_passes.planning.runners_up import choices_of

_WHEN = {"stays": "before the loop", "streams": "each step", "result": "after the loop"}
_ACTIONS = {
    "fetch": "loads {} into registers",
    "write": "fills the buffer of {}",
    "multiply": "computes {}",
    "softmax": "takes the softmax of {}",
}


def division(kernel: KernelReport) -> Table:
    def row(each: TiledSize, work: WorkDivision) -> tuple[str, ...]:
        size = f"?, taken as {each.assumed:,}" if each.size is None else f"{each.size:,}"
        padding = 0 if each.size is None else -each.size % each.tile
        padded = f"{each.assumed + padding:,}" if padding else ""
        return each.name, size, str(each.tile), padded, _tiles(each, work, kernel.split)

    rows = [row(each, kernel.work) for each in kernel.work.sizes] if kernel.work else []
    return Table("How the work is divided", ("", "size", "tile", "padded to", "tiles"), rows)


def _tiles(size: TiledSize, work: WorkDivision, split: Split | None) -> str:
    tiles = -(-size.assumed // size.tile)
    if size.name == STREAM and split and not work.skips_tiles:
        return f"{split.parts} parts over workgroups, each of which takes all {count(tiles, 'step')}"
    if size.name == STREAM and split and split.part_keys:
        steps = count(-(-split.part_keys // size.tile), "step")
        return f"{split.parts} parts over workgroups, with up to {steps} in each"
    if size.name == STREAM and split:
        return f"{split.parts} parts over workgroups, with a step for each tile of a part"
    if size.over == "steps":
        return count(tiles, "step") if size.name == STREAM else "the stream once for each"
    if tiles == 1:
        return "whole"
    has_scores = any(each.over == "nothing" for each in work.sizes)
    again = ", each of which computes the scores" if has_scores and size.name not in ("batch", ROWS) else ""
    return f"{tiles:,} over workgroups{again}"


def work_words(kernel: KernelReport) -> list[str]:
    """What the table of the division cannot say."""
    words = _split_words(kernel, kernel.split) if kernel.split else []
    return words + (_mask_words(kernel.work) if kernel.work else [])


def _split_words(kernel: KernelReport, split: Split) -> list[str]:
    sizes = kernel.contractions[0].sizes if kernel.contractions else None
    keys = sizes.n if sizes else None
    if_small = " if the batch is small" * bool(sizes and sizes.batch is None)
    what = f"The keys are split into {split.parts} parts, whose length is worked out at run time."
    if keys and split.part_keys:
        filled, last = -(-keys // split.part_keys), keys % split.part_keys
        what = f"The {keys:,} keys are split into {split.parts} parts of {split.part_keys:,}."
        what += f" Part {filled} has only {last:,}." if last else ""
        what += f" No keys are left for the last {count(split.parts - filled, 'part')}." * (
            filled < split.parts
        )
    merger = f"The kernel {split.merged_by}" if split.merged_by else "A second kernel"
    words = [
        f"{what} Unsplit, there is work for about {count(split.subgroups_unsplit, 'subgroup')}{if_small}, "
        f"and it takes up to {split.subgroups_wanted:,} to keep this GPU's memory busy.",
        "A softmax needs all of a row's keys, so each part stores its sums with their maximum and total. "
        f"{merger} rescales them to one maximum, adds them and divides.",
    ]
    words += ["IREE's code skips no tiles, so each part still walks all keys."] * (kernel.work is None)
    return words + ["The attention's own mask applies within each part."] * split.has_own_mask


def merge_words(kernels: Iterable[KernelReport]) -> list[str]:
    return [
        f"{kernel.name} merges the {merge.parts} parts of the keys of {merge.of or 'an attention'}."
        for kernel in kernels
        if (merge := kernel.merge)
    ]


def _mask_words(work: WorkDivision) -> list[str]:
    words = []
    if work.band_keeps is not None:
        share = f"{work.band_keeps:.0%}" if work.band_keeps >= 0.01 else "under 1%"
        words.append(
            f"A band masks scores, and the cost model expects it to keep {share} of them. "
            f"Tiles that it hides wholly are {'skipped' if work.skips_tiles else 'computed all the same'}."
        )
    if work.mask_bytes:
        words.append(f"A mask or bias is read from memory, {count(work.mask_bytes, 'byte')} for each score.")
    if work.key_mask_bytes:
        size = count(work.key_mask_bytes, "byte")
        words.append(f"A mask or bias is read from memory, {size} for each key.")
    return words


def plan_words(kernel: KernelReport) -> list[str]:
    if not (best := kernel.estimated.chosen):
        return []
    choices = ", ".join(f"{name} {value}" for name, value in choices_of(best.plan).items())
    words = [f"The plan: {choices}."]
    if best.plan.producers:
        words.append(
            f"{best.plan.producers} subgroups only copy, as far ahead as the buffers have room, and the "
            f"other {best.plan.subgroups} multiply."
            + " There are only as many workgroups as run at once, and each takes tile after tile."
            * best.plan.persistent
        )
    elif best.plan.steps and (reason := _why_not_wgmma(kernel)):
        words.append(f"It uses mma.sync and not wgmma: {reason}.")
    if kernel.work and (spare := kernel.work.spare_registers):
        words.append(
            f"An earlier plan spilled, so the estimates count {spare} more registers than they need."
        )
    return words


def _why_not_wgmma(kernel: KernelReport) -> str | None:
    hardware = HARDWARE.get(kernel.target or "")
    if hardware is None or not any(each.is_async for each in hardware.intrinsics):
        return None
    if kernel.chosen_by == "plan file":
        return "the plan file asks for that"
    rows = next((each.assumed for each in kernel.work.sizes if each.name == ROWS), 0) if kernel.work else 0
    if rows < FEWEST_WARPGROUP_ROWS:
        return f"a wgmma takes 64 rows, and there {'is' if rows == 1 else 'are'} only {rows}"
    rival = next((each for each in kernel.estimated.runners_up if each.plan.producers), None)
    if rival is None:
        return "--intrinsic asks for that, or no tiling for wgmma fits the registers and shared memory"
    return f"the best plan with wgmma is {rival.lost_because}"


def transfers(kernel: KernelReport) -> Table:
    best, work = kernel.estimated.chosen, kernel.work
    rows = [_transfer(role, best.plan.transfer(role.name)) for role in work.roles] if best and work else []
    header = ("", "when", "path", "a lane's access", "in shared memory", "read by")
    return Table("How each operand travels", header, rows)


def _transfer(role: RoleReport, transfer: Transfer) -> tuple[str, ...]:
    name = role.name if role.anchor in (None, role.name) else f"{role.anchor} ({role.name})"
    if not transfer.is_staged:
        return name, _WHEN[role.kind], transfer.path, "", "", ""
    access = f"{transfer.width * role.element_bytes} B along {role.dims[transfer.minor]}"
    access += f", of {transfer.depth} rows that it transposes" * (transfer.depth > 1)
    access = f"none: boxes along {role.dims[transfer.minor]}" if transfer.is_bulk else access
    access += f", in pages of {transfer.page}" * bool(transfer.page)
    shared = shared_words(transfer.shared, role.dims, transfer.copies) if transfer.shared else ""
    return (
        name,
        _WHEN[role.kind],
        transfer.path,
        access,
        shared,
        transfer.path
        if role.kind == "result" and transfer.is_bulk
        else transfer.read + ", each step" * transfer.reread,
    )


def schedule(kernel: KernelReport) -> Table:
    best, work = kernel.estimated.chosen, kernel.work
    anchors = {role.name: role.anchor or role.name for role in (work.roles if work else ())}
    products = {str(number): each.name for number, each in enumerate(kernel.contractions, 1)}
    rows = [
        (
            str(task),
            _ACTIONS[task.action].format((anchors | products).get(task.subject, task.subject)),
            {0: "this step", 1: "the next step"}.get(task.ahead, f"{task.ahead} steps later"),
        )
        for task in (best.plan.schedule.tasks if best and best.plan.schedule else ())
    ]
    title = "The loop's schedule, in the order of one step"
    if best and best.plan.schedule and best.plan.schedule.staggered:
        turns = (
            "the warpgroups taking turns"
            if best.plan.producers
            else "half of the subgroups half a step behind"
        )
        title += f", with {turns}"
    return Table(title, ("", "what it does", "for"), rows)


def _differences(candidate: CandidateReport) -> str:
    listed = (
        f"{each.choice} {each.this or 'none'}, not {each.chosen or 'none'}" for each in candidate.differences
    )
    return "; ".join(listed) or "the chosen plan"


def ranking(kernel: KernelReport) -> Table:
    best = kernel.estimated.chosen
    rows = [
        (
            _differences(each),
            f"{each.relative_cost:.3f}",
            *(f"{cycles:,.0f}" for cycles in vars(each.busy_cycles).values()),
            each.lost_because or "",
        )
        for each in ((best, *kernel.estimated.runners_up) if best else ())
    ]
    header = ("how it differs", "cost", "matrix", "vector", "shared", "why it lost")
    return Table("Cost model, estimated: relative cost, and busy cycles over the whole launch", header, rows)

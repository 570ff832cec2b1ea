"""What the words of a report mean."""

from __future__ import annotations

from layout_passes.pipelines.explaining.model import KernelReport, Report
from layout_passes.pipelines.explaining.outline import Table

_LAYOUTS = {
    "lane": "One thread of a subgroup.",
    "subgroup": "Lanes that run in step: a wave on AMD, a warp on NVIDIA.",
    "register": "One of a lane's elements of a tile, counted row-major. Two f16 share a real register.",
    "tile": "The block of an operand or result that a workgroup holds at one time.",
    "layout": "Which subgroup, lane and register hold each element of a tile.",
    "run": "Neighbouring elements that one lane holds.",
    "per lane": "How many of a tile's elements each lane holds.",
    "intrinsic": "A matrix instruction. The hardware fixes the layouts of its inputs and its result.",
    "M, N, K": "A contraction multiplies M×K by K×N. Attention's K names both its keys and this axis.",
}
_KERNELS = {
    "workgroup": "Subgroups that run on one compute unit and share its shared memory.",
    "grid": "All workgroups of one launch. Its fill is the share of the GPU's room for them that it uses.",
    "batch": "Independent copies of a contraction. In a plan, also grouped heads and an image's rows.",
    "anchor": "A place in the kernel where a tile's layout is fixed.",
    "transposed": "The product is issued with its rows along the intrinsic's N, not its M.",
    "price": "What it takes to get a tile into a layout: nothing, an exchange of lanes, or shared memory.",
    "bank": "Shared memory serves one 4-byte word from each bank in a cycle. A second word is a conflict.",
    "phase": "The lanes whose shared-memory accesses are served together.",
    "swizzled": "Each row's columns are permuted, so that rows start in different banks without padding.",
    "interleaved": "The short runs that one lane reads in turn are stored side by side.",
    "SIMD": "The part of a compute unit that runs subgroups, and has the registers.",
    "occupancy": "How many subgroups fit on a SIMD, by registers and shared memory. More hide more waits.",
    "spills": "Registers that did not fit, and are kept in memory.",
    "likely bottleneck": "The part of the GPU that is busy longest. Latency means that it mostly waits.",
}
_LOOPS = {
    "hot loop": "One subgroup's trip round the loop of matrix instructions, less what a branch can skip.",
    "matrix cycles": "How long the loop's matrix instructions keep a matrix core, at its peak rate.",
    "vector cycles": "How long its other arithmetic keeps the vector unit. An exp takes longer than an add.",
    "LDS instructions": "Reads and writes of shared memory, and exchanges between lanes that go through it.",
    "hidden": "Vector work that fits behind the subgroup's own matrix instructions, while they run.",
    "longest bare stretch": "The most vector cycles between one matrix instruction and the next.",
    "ping-pong": "Half of the subgroups run one barrier behind, so the halves take turns at the matrix core.",
    "LDS stalls": "Waits for shared memory that would hold up a subgroup alone on its SIMD.",
    "matrix-core use": "The share of the loop's time in which they work. Under 10 points apart means little.",
    "count": "Read from the assembly, with each instruction at its peak rate.",
    "estimate": "From a model of one SIMD, with assumed latencies and no caches or bank conflicts.",
}
_PLANS = {
    "rows": "What workgroups share out: a matmul's M, or attention's queries (keys, for dK and dV).",
    "stream": "What the loop walks along: a matmul's K, or attention's keys (queries, for dK and dV).",
    "head": "The axis that scores sum over.",
    "columns": "The result's other axis: the head size of V, or a matmul's N.",
    "repeats": "Further axes that are summed, such as a convolution's window.",
    "step": "One turn of the loop, which takes one tile of the stream.",
    "band": "A mask that is linear in the row and the key, such as a causal mask or a sliding window.",
    "subgroups": "In a plan, how many split the rows × how many split the columns.",
    "lanes": "In a plan without an intrinsic, how many split the rows × the stream × the head or columns.",
    "k_run": "How many neighbours along K a lane holds, for each product.",
    "promote": "Whether the tiles of the stream go through shared memory.",
    "residence": "Where Q waits: in registers (direct, or staged through shared memory), or shared.",
    "buffers": "Shared copies of each tile of the stream, to fetch ahead into. 0 fetches nothing ahead.",
    "pipelined": "Whether tiles are written, and scores multiplied, a step before they are used.",
    "ping_pong": "Whether half of the subgroups run half a step behind, so that the halves take turns.",
    "swapped": "Whether a matmul is computed transposed, so that its N is the rows.",
    "padded": "Whether rows in shared memory may be padded. If not, they are swizzled.",
    "stage_results": "Whether results pass through shared memory, for wider stores.",
    "path": "Direct is between memory and a tile's registers. The others lead through shared memory.",
    "read by": "What takes a tile out of shared memory: plain reads, or an instruction made for matrices.",
    "cost": "The estimated time, over that of the chosen plan.",
    "busy cycles": "How long a whole launch keeps an average matrix core, vector unit or shared memory busy.",
}


def _kernels(report: Report) -> tuple[KernelReport, ...]:
    return (*report.kernels, *(report.comparison.kernels if report.comparison else ()))


def _of_loops(report: Report) -> dict[str, str]:
    return _LOOPS if any(kernel.hot_loop and kernel.hot_loop.counts for kernel in _kernels(report)) else {}


def _of_plans(report: Report) -> dict[str, str]:
    works = [kernel.work for kernel in _kernels(report) if kernel.work]
    has_band = any(work.band_keeps is not None for work in works)
    return {term: meaning for term, meaning in _PLANS.items() if works and (has_band or term != "band")}


def all_terms(report: Report) -> dict[str, str]:
    return _LAYOUTS | (_KERNELS if report.kernels else {}) | _of_loops(report) | _of_plans(report)


def loop_terms(report: Report) -> Table:
    return Table("Terms of the hot loop", (), list(_of_loops(report).items()))


def plan_terms(report: Report) -> Table:
    """For a terminal, only the words that are the planner's own."""
    return Table("Terms of a plan", (), list(_of_plans(report).items()))

"""Takes what a run needs from a compile, as plain data.

The functions of a module are `readers` for `compile_source`. They run in its worker, and import the compiler
only there.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from layout_passes.host.code import HostProgram, name_in_ptx
from layout_passes.pipelines.runtime.launches import EntryPoint

if TYPE_CHECKING:
    from iree.compiler import ir

    from layout_passes.pipelines.result import CompileResult

DeviceTexts = list[dict[str, Any]]
"""For each code object, the `llvm_ir` and the `assembly` that the simulator reads. PTX does not say how much
shared memory a launch gets, so NVIDIA's have the `shared_bytes` of each kernel too."""

IMAGES = (".hsaco", ".ptx")
"""How the names of the files that a driver loads end."""

SIMULATED_TEXTS = _IR_SUFFIX, _ASSEMBLY_SUFFIX, _PTX_SUFFIX = ".optimized.ll", ".rocmasm", ".ptx"


class Export(NamedTuple):
    workgroup_size: list[int]
    shared_bytes: int
    reads_grid_size: bool


def read_host_program(module: ir.Operation) -> HostProgram:
    """At the phase `hal`."""
    from layout_passes.host.importer import import_host_program

    return import_host_program(module)


def read_exports(module: ir.Operation) -> dict[str, Export]:
    """Each kernel by name, at the phase `executable-targets`."""
    from layout_passes.base import walk

    ops, exports = list(walk(module)), {}
    functions = {op.attributes["sym_name"].value: op for op in ops if op.name == "llvm.func"}
    for attributes in (op.attributes for op in ops if op.name == "hal.executable.export"):
        name = attributes["sym_name"].value
        exports[name] = Export(
            [size.value for size in attributes["workgroup_size"]] if "workgroup_size" in attributes else [],
            attributes["workgroup_local_memory"].value if "workgroup_local_memory" in attributes else 0,
            name in functions and any(map(_reads_grid_size, walk(functions[name]))),
        )
    return exports


def _reads_grid_size(op: ir.Operation) -> bool:
    if op.name == "llvm.call" and "callee" in op.attributes:
        return bool(op.attributes["callee"].value == "__ockl_get_num_groups")
    return bool(op.name == "nvvm.read.ptx.sreg.nctaid.x")


def device_texts(files: Mapping[str, bytes], kernels: Mapping[str, Export | EntryPoint]) -> DeviceTexts:
    """From the back end's intermediate files, by name."""
    shared_bytes = {name: kernel.shared_bytes for name, kernel in kernels.items()}
    texts: DeviceTexts = []
    for stem in sorted(name.removesuffix(_IR_SUFFIX) for name in files if name.endswith(_IR_SUFFIX)):
        llvm_ir = files[stem + _IR_SUFFIX].decode()
        if assembly := files.get(stem + _ASSEMBLY_SUFFIX):
            texts.append({"llvm_ir": llvm_ir, "assembly": assembly.decode()})
        elif ptx := files.get(stem + _PTX_SUFFIX):
            header = ptx.decode().partition(".address_size")[0]  # It names the target; the rest is not read.
            texts.append({"llvm_ir": llvm_ir, "assembly": header, "shared_bytes": shared_bytes})
    return texts


def entry_points(result: CompileResult) -> dict[str, EntryPoint]:
    """By kernel name, for a compile that had `read_exports` and kept its intermediates."""
    images = {name: data for name, data in result.intermediates.items() if name.endswith(IMAGES)}
    planned = {kernel.name for kernel in result.kernels if kernel.planning}
    found = {}
    for name, export in result.snapshots["executable-targets"].items():
        spellings = "|".join(map(re.escape, (name, name_in_ptx(name))))
        whole_name = re.compile(rf"({spellings})\b".encode())  # `dispatch_1` is in `dispatch_10` too.
        image = next(each for each in images if whole_name.search(images[each]))
        # IREE reads the grid's size for one thing: the step of the loop that it puts around a kernel.
        loops = export.reads_grid_size and name not in planned
        found[name] = EntryPoint(image, export.workgroup_size, export.shared_bytes, loops)
    return found

"""Runs kernels written in LLVM IR by hand, with no compiler."""

import numpy as np

from layout_passes.simulator.buffers import Buffer, Span
from layout_passes.simulator.device.dispatch import dispatch
from layout_passes.simulator.device.kernel import LoweredKernel
from layout_passes.simulator.device.slicing import whole
from layout_passes.simulator.host.commands import Dispatch
from layout_passes.simulator.llvm.parser import Module
from layout_passes.simulator.targets import TARGETS

RELEASE = 'fence syncscope("workgroup") release'
BARE_BARRIER = "call void @llvm.amdgcn.s.barrier()"
BARRIER = f'{RELEASE}\n{BARE_BARRIER}\nfence syncscope("workgroup") acquire'
SIGNAL = f"{RELEASE}\ncall void @llvm.amdgcn.s.barrier.signal(i32 -1)"
WAIT = "call void @llvm.amdgcn.s.barrier.wait(i16 -1)"


def wave_size(target):
    return 64 if target.startswith("gfx9") else 32


def module_text(body, buffers, threads):
    """The body sees %t (the thread), %g (the workgroup), %i (the global thread) and @lds (4,096 bytes)."""
    arguments = ", ".join(f"ptr addrspace(1) %{name}" for name in buffers)
    lines = (line.strip() for line in body.strip().splitlines())
    return "\n".join(
        [
            "@lds = private unnamed_addr addrspace(3) global [1024 x i32] undef, align 16",
            f"define amdgpu_kernel void @kernel({arguments}) !reqd_work_group_size !0 {{",
            "entry:",
            "  %t = call i32 @llvm.amdgcn.workitem.id.x()",
            "  %g = call i32 @llvm.amdgcn.workgroup.id.x()",
            f"  %first = mul i32 %g, {threads}",
            "  %i = add i32 %first, %t",
            *(line if line.endswith(":") else f"  {line}" for line in lines),
            "  ret void",
            "}",
            f"!0 = !{{i32 {threads}, i32 1, i32 1}}",
        ]
    )


def prepare(body, target="gfx942", threads=None, groups=1, **arrays):
    module = Module(module_text(body, arrays, threads or wave_size(target)))
    kernel = LoweredKernel(module.function("kernel"), module.variables, TARGETS[target], wave_size(target))
    spans = tuple(Span(Buffer(array.nbytes, name, array), 0, array.nbytes) for name, array in arrays.items())
    return kernel, Dispatch("kernel", (groups, 1, 1), (), spans)


def run(body, target="gfx942", threads=None, groups=1, **arrays):
    """Each keyword array becomes a pointer of that name. Returns the last one's new contents."""
    kernel, launch = prepare(body, target, threads, groups, **arrays)
    dispatch(whole(kernel), launch, lambda fraction: None)
    last = list(arrays.values())[-1]
    return launch.bindings[-1].data.view(last.dtype).reshape(last.shape)


def load(name, type):
    """Defines %NAME.value as this thread's element of a buffer."""
    return f"""%{name}.at = getelementptr {type}, ptr addrspace(1) %{name}, i32 %i
        %{name}.value = load {type}, ptr addrspace(1) %{name}.at"""


def store(value, type="i32"):
    """Writes this thread's element of %out."""
    return f"""%out.at = getelementptr {type}, ptr addrspace(1) %out, i32 %i
        store {type} {value}, ptr addrspace(1) %out.at"""


def per_thread(body, target="gfx942", threads=None, groups=1, **arrays):
    """The i32 that each thread leaves in %r."""
    out = np.full((threads or wave_size(target)) * groups, -1, np.int32)
    return run(f"{body}\n{store('%r')}", target, threads, groups, **arrays, out=out)

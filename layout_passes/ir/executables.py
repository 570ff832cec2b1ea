"""What lies around a kernel once IREE has outlined it: its executable, and the host program."""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.ir.walking import body_of, children, ops_named, symbol_name


def variant_of(kernel: ir.Operation) -> ir.Operation | None:
    """None for a function that is in no executable."""
    variant = kernel.parent and kernel.parent.parent
    return variant if variant is not None and variant.name == "hal.executable.variant" else None


def entry_point(variant: ir.Operation, kernel: ir.Operation) -> tuple[str, str, str]:
    """The names by which a launch refers to a kernel."""
    return symbol_name(variant.parent), symbol_name(variant), symbol_name(kernel)


def exports_of(kernel: ir.Operation, scope: ir.Operation) -> list[ir.Operation]:
    """Those with its name, in one variant or in a whole executable."""
    return [op for op in ops_named(scope, "hal.executable.export") if symbol_name(op) == symbol_name(kernel)]


def host_ops_named(module: ir.Operation, name: str) -> list[ir.Operation]:
    """As `ops_named`, without the time that it takes to walk the kernels."""
    hosts = (op for op in children(body_of(module)) if op.name != "hal.executable")
    return [op for host in hosts for op in ops_named(host, name)]

"""IREE's compiler library, loaded once in a worker process with the user's flags.

The module stays in memory from parsing to output. A cut costs no printing or parsing, keeps locations, and
every pass sees the same global flags as it would in `iree-compile`. The Python wrappers in
`iree.compiler.api` lack several functions of IREE's C API (embedding_api.h). Only this file goes past them.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from iree.compiler import api, ir
from iree.compiler.api import ctypes_dl

from layout_passes.pipelines.iree_flags import IreeFlags
from layout_passes.pipelines.source import BYTECODE_MAGIC

_PIPELINE_OF_MODE = {"std": 0, "precompile": 2, "vm": 3}


class CompilerFailed(Exception):
    """IREE gave up. Its reasons went to the context's diagnostic handler."""


class Compiler:
    def __init__(self, flags: IreeFlags) -> None:
        """IREE prints a message and ends the process if it does not accept the flags."""
        self._flags = flags
        self._remarks_pending = bool(flags.remarks_filter)
        self._parsed: list[api.Invocation] = []
        argv = [os.fsencode(word) for word in ("iree-compile", *flags.library)]
        self._argv = (ctypes.c_char_p * len(argv))(*argv)  # LLVM keeps pointers into it.
        _call("SetupGlobalCL", len(argv), self._argv, b"", False)
        self._session = api.Session()
        self.context: ir.Context = self._session.context

    def parse(self, path: Path, name: str) -> ir.Operation:
        """Parses a file of `Request.inputs`. Locations in text get `name` as their file."""
        with path.open("rb") as stream:
            is_bytecode = stream.read(len(BYTECODE_MAGIC)) == BYTECODE_MAGIC
        if is_bytecode:  # IREE maps it, which aligns its resources.
            opened = api.Source.open_file(self._session, str(path))
        else:
            name = name.encode(errors="replace").decode()
            opened = api.Source.wrap_buffer(self._session, path.read_bytes(), buffer_name=name)
        invocation = self._session.invocation()
        self._parsed.append(invocation)  # It owns the buffer, which the module may point into.
        if self._remarks_pending:  # The context keeps the stream open; a second call would truncate the file.
            self._remarks_pending = False
            remarks = map(os.fsencode, (self._flags.remarks_filter, self._flags.remarks_file))
            _call("InvocationSetupRemarks", invocation._inv_p, *remarks)
        _check(invocation.parse_source(opened))
        return invocation.export_module()

    def run_phases(
        self, module: ir.Operation, start: str, end: str, mode: str = "std", dump_to: Path | None = None
    ) -> None:
        """Runs IREE's flow on `module`, from after phase `start` to the end of phase `end`."""
        with self._invocation(module) as invocation:
            _call("InvocationSetCompileFromPhase", invocation._inv_p, start.encode())
            _call("InvocationSetCompileToPhase", invocation._inv_p, end.encode())
            if dump_to is not None:
                _call("InvocationSetDumpCompilationPhasesTo", invocation._inv_p, os.fsencode(dump_to))
            _check(invocation.execute(_PIPELINE_OF_MODE[mode]))

    def run_pipeline(self, op: ir.Operation, pipeline: str) -> None:
        """Runs a textual pass pipeline on `op`, under the user's flags such as --mlir-print-ir-after."""
        with self._invocation(op) as invocation:
            _check(invocation.execute_text_pass_pipeline(pipeline))

    def write(self, module: ir.Operation, output: api.Output) -> None:
        """Appends `module` to `output`, in the form that the flags ask for."""
        flags = self._flags
        with self._invocation(module, verify=False) as invocation:
            if flags.compile_mode == "hal-executable":
                _output("HALExecutable", invocation, output)
            elif flags.outputs_mlir and flags.emit_bytecode:
                _output("IRBytecode", invocation, output, flags.bytecode_version)
            elif flags.outputs_mlir:
                _output("IR", invocation, output)
            else:
                _output("VMCSource" if flags.output_format == "vm-c" else "VMBytecode", invocation, output)

    def exit_process(self) -> NoReturn:
        """Ends the process once IREE has finished its files, without the cost of tearing Python down."""
        sys.stdout.flush()
        gc.disable()  # A Python object that is collected from here on could touch the destroyed context.
        if self._flags.remarks_filter:
            # MLIR writes remarks when the context is destroyed, and the bindings never let go of this one.
            context = ctypes_dl.PyCapsule_GetPointer(
                self.context._CAPIPtr, ctypes_dl.MLIR_PYTHON_CAPSULE_CONTEXT
            )
            ctypes_dl._dylib.mlirContextDestroy(ctypes.c_void_p(context))
        ctypes.CDLL(None).exit(0)  # Unlike os._exit, this flushes LLVM's streams.
        raise AssertionError("exit returned")

    @contextmanager
    def _invocation(self, op: ir.Operation, verify: bool = True) -> Iterator[api.Invocation]:
        with self._session.invocation() as invocation:
            # Importing verifies too, which would repeat the work of the step before.
            _call("InvocationSetVerifyIR", invocation._inv_p, False)
            invocation.import_module(op)
            _call("InvocationSetVerifyIR", invocation._inv_p, verify and self._flags.verify)
            yield invocation


def _call(name: str, *arguments: Any, returns: Any = None) -> Any:
    """Calls `ireeCompiler<name>`. Integers pass as pointer-sized words, which suits handles and counts."""
    function = ctypes_dl._dylib[f"ireeCompiler{name}"]  # Indexing gives a fresh, unshared prototype.
    function.restype = returns
    return function(*(ctypes.c_ssize_t(value) if isinstance(value, int) else value for value in arguments))


def _output(form: str, invocation: api.Invocation, output: api.Output, *options: int) -> None:
    error = _call(
        f"InvocationOutput{form}", invocation._inv_p, output._output_p, *options, returns=ctypes.c_void_p
    )
    if error:
        message = _call("ErrorGetMessage", error, returns=ctypes.c_char_p)
        raise CompilerFailed(message.decode(errors="replace"))


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise CompilerFailed()

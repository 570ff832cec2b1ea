"""The simulator's host machine, against IREE's VM running the same functions."""

from itertools import product

import numpy as np
import pytest
from iree.compiler import tools

from layout_passes.pipelines import RunError, Runnable
from layout_passes.pipelines.running.runnable import input_types
from layout_passes.pipelines.running.runtime import LoadedModule

DIVISIONS = ("divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi")
OTHERS = ("addi", "subi", "muli", "maxsi", "maxui", "minsi", "minui", "xori", "shli", "shrsi", "shrui")
BITS = {"i8": 8, "i32": 32, "i64": 64}


def _bodies(type):
    """By name: the result's type, and what computes %r from %a and %b."""
    bodies = {name: (type, f"%r = arith.{name} %a, %b : {type}") for name in (*DIVISIONS, *OTHERS)}
    bodies |= {name: (type, f"%r = math.{name} %a : {type}") for name in ("absi", "ctlz")}
    total = f"%sum = arith.addi %a, %b : {type}\n"
    bodies |= {p: ("i1", f"{total} %r = arith.cmpi {p}, %sum, %b : {type}") for p in ("slt", "ult", "eq")}
    casts = {"index_cast": "index", "index_castui": "index", "sitofp": "f32", "uitofp": "f32"}
    casts |= {"trunci": "i16"} if type != "i8" else {"extsi": "i64", "extui": "i32"}
    return bodies | {
        name: (to, f"{total} %r = arith.{name} %sum : {type} to {to}") for name, to in casts.items()
    }


def _on_the_vm(text):
    return LoadedModule(tools.compile_str(text, target_backends=["vmvx"]), "local-sync")


def test_integers_wrap_as_on_the_vm():
    text = "\n".join(
        f"func.func @{name}_{type}(%a: {type}, %b: {type}) -> {to} {{ {body}\n return %r : {to} }}"
        for type in BITS
        for name, (to, body) in _bodies(type).items()
    )
    program, machine, differences = Runnable.from_string(text, target="gfx942"), _on_the_vm(text), []
    for type, bits in BITS.items():
        largest = 2 ** (bits - 1) - 1
        for name, (a, b) in product(_bodies(type), product([0, -1, -7, 70, largest, -largest - 1], repeat=2)):
            if name in DIVISIONS and b in (0, -1):  # These would kill the process.
                continue
            function, inputs = f"{name}_{type}", [np.array(each, f"i{bits // 8}") for each in (a, b)]
            (ours,) = program.run(inputs, function=function, time_limit=None)
            (theirs,) = machine.call(function, inputs, input_types(program, function))
            if ours != theirs.astype(ours.dtype):
                differences.append((function, a, b, ours, theirs))
    assert not differences


CAUSE = "the stride of a.c: must be positive; " + "this is a long explanation, " * 30 + "so copy the keys"
STOPS = {
    "asserts": f'cf.assert %ok, "{CAUSE}"',
    "checks": f"""%fine = arith.constant 0 : i32
        %out_of_range = arith.constant 11 : i32
        %status = arith.select %ok, %fine, %out_of_range : i32
        util.status.check_ok %status, "{CAUSE}" """,
}


def test_a_program_that_stops_gives_its_whole_cause():
    text = "\n".join(
        f"""func.func @{name}(%x: tensor<8xf32>, %stride: i64) -> tensor<8xf32> {{
          %zero = arith.constant 0 : i64
          %ok = arith.cmpi sgt, %stride, %zero : i64
          {stop}
          %twice = arith.addf %x, %x : tensor<8xf32>
          return %twice : tensor<8xf32>
        }}"""
        for name, stop in STOPS.items()
    )
    program, machine, ones = Runnable.from_string(text, target="gfx942"), _on_the_vm(text), np.ones(8, "f4")

    def on_the_vm(inputs, function):
        return machine.call(function, inputs, input_types(program, function))

    for name, call in product(STOPS, (program.run, program.count, on_the_vm)):
        assert len(call([ones, np.array(2**40)], function=name)) == 1
        with pytest.raises(RunError) as raised:
            call([ones, np.array(-(2**40))], function=name)
        assert str(raised.value) == f"the program stops with: {CAUSE}"

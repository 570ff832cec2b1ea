"""Draws a whole program: producers, an attention or a matmul, consumers, several results and options."""

from dataclasses import dataclass, replace

import numpy as np
import views
from attentions import LENGTHS, draw_attention, roundoff
from drawing import Axis, Drawing, Tensor, is_float, shape_of
from layers import draw_layer
from scalars import wrapped
from spelt_out import draw_spelt_out
from support.arrays import arranged
from support.mlir import commas
from support.targets import MAIN_TARGETS, NVIDIA_TARGETS

FIRST_SPELT_OUT = 1_000_000
"""Seeds from here on draw attention that is spelt out."""
FIRST_LAYER = 2_000_000
"""And those from here on draw layers with quantised weights, long sums and norms."""
_OPTIONAL_PASSES = ("fuse-masks", "split-cache", "mask-edges-only", "lean-softmax", "lazy-rescale", "overlap")


@dataclass(frozen=True)
class Program:
    text: str
    options: dict
    inputs: list
    results: list
    features: set


def _draw_matmul(drawing):
    drawing.features.add("matmul")
    m, n, k = (Axis(drawing.choose(*LENGTHS, 48, 64, 128), drawing.chance(0.15)) for _ in range(3))
    batch = (Axis(drawing.choose(2, 3)),) * drawing.chance(0.3)
    element = drawing.choose("f16", "f16", "bf16", "f32", "i8", "i8", "i8", "i32")
    total = (
        "f32"
        if is_float(element)
        else drawing.choose("i32", "i32", "i32", "f32" if element == "i8" else "i32")
    )
    lhs, rhs = (
        views.operand(drawing, (*batch, *drawing.shuffled(axes)), element) for axes in ((m, k), (k, n))
    )
    loops, axes = (*batch, m, n, k), (*batch, m, n)
    start = views.operand(drawing, axes, total) if drawing.chance(0.2) else None

    def widened(name, tensor):
        """The name of an element in the accumulator's type, and the numbers that the elements stand for."""
        numbers = arranged(tensor.array, tensor.axes, loops)
        if is_float(element) and element != total:
            name = drawing.op(f"arith.extf {name} : {element} to {total}")
        elif element != total:
            sign, numbers = drawing.choose(("s", numbers), ("u", numbers % 256))
            drawing.features.add("unsigned operand" if sign == "u" else "signed operand")
            name = drawing.op(
                f"arith.{f'{sign}itofp' if is_float(total) else f'ext{sign}i'} {name} : i8 to {total}"
            )
        if is_float(total) and drawing.chance(0.1):
            return drawing.op(f"arith.negf {name} : {total}"), -numbers
        return name, numbers

    def draw_op():
        init, kind = start or drawing.filled(axes, total, 0), total[0]
        factors = []

        def combine(first, second, running):
            (a, left), (b, right) = widened(first, lhs), widened(second, rhs)
            factors.extend((left, right))
            product = drawing.op(f"arith.mul{kind} {a}, {b} : {total}")
            return drawing.op(f"arith.add{kind} {running}, {product} : {total}")

        name = drawing.reduction([lhs, rhs], init, combine)
        left, right = factors
        left, right = left[..., 0, :], right[..., 0, :, :].swapaxes(-1, -2)
        exact = left @ right + init.array
        if not is_float(total):
            return [Tensor(name, axes, total, wrapped(exact, total))]
        return [Tensor(name, axes, total, exact, 1e-5 * (np.abs(left) @ np.abs(right) + np.abs(init.array)))]

    return draw_op


def _combined(drawing, source, axes):
    """Adds another tensor over `axes`, which may be more than the source's."""
    other = views.random_input(drawing, [axes, axes[-1:]][drawing.chance(0.3)], source.element)
    op = "addf" if is_float(source.element) else "addi"
    name = drawing.generic(
        axes,
        [source, other],
        source.element,
        lambda a, b: drawing.op(f"arith.{op} {a}, {b} : {source.element}"),
    )
    array = np.broadcast_to(
        arranged(source.array, source.axes, axes) + arranged(other.array, other.axes, axes), shape_of(axes)
    )
    if not is_float(source.element):
        return Tensor(name, axes, source.element, wrapped(array, source.element))
    slack = arranged(np.broadcast_to(source.slack, source.array.shape), source.axes, axes)
    return Tensor(name, axes, source.element, array, slack + 2 * roundoff(source.element) * np.abs(array))


def _consumed(drawing, source):
    axes, kind = (
        source.axes,
        drawing.choose(
            "add", "add", "widen", "transpose", "slice", "insert", "pad", "gather", "cast", "join"
        ),
    )
    if not axes:
        return source
    position = drawing.shape.randrange(len(axes))
    before, axis, after = axes[:position], axes[position], axes[position + 1 :]
    if kind == "widen":
        drawing.features.add("broadcast")
        return _combined(
            drawing,
            source,
            (*before, Axis(drawing.choose(2, axis.size % 4 + 1), drawing.chance(0.2)), axis, *after),
        )
    if kind == "transpose":
        return views.rearranged(drawing, source, drawing.shuffled(axes))
    if kind == "slice":
        return views.sliced(
            drawing, source, (*before, Axis(drawing.shape.randint(1, axis.size), axis.is_dynamic), *after)
        )
    if kind == "insert":
        return views.inserted(drawing, source, position)
    if kind == "pad":
        return views.padded(
            drawing, source, position, Axis(axis.size + drawing.choose(1, 8), axis.is_dynamic)
        )
    if kind == "gather":
        return views.gathered(drawing, source, position, Axis(drawing.choose(1, 5, axis.size)))
    if kind == "join" and after:
        joined = Axis(axis.size * after[0].size, axis.is_dynamic or after[0].is_dynamic)
        return views.reshaped(drawing, source, (*before, joined, *after[1:]), position)
    if kind == "cast" and source.element == "i32":
        name = drawing.generic(axes, [source], "i8", lambda x: drawing.op(f"arith.trunci {x} : i32 to i8"))
        return Tensor(name, axes, "i8", wrapped(source.array, "i8"))
    if kind == "cast" and source.element in ("f16", "bf16"):
        name = drawing.generic(
            axes, [source], "f32", lambda x: drawing.op(f"arith.extf {x} : {source.element} to f32")
        )
        return replace(source, name=name, element="f32")
    return _combined(drawing, source, axes)


def _results(drawing, draw_op):
    made, results = draw_op(), []
    for tensor in [*made, *(drawing.choose(*made) for _ in range(drawing.choose(0, 0, 0, 1, 1, 2)))]:
        for _ in range(drawing.choose(0, 0, 1, 1, 2) or any(tensor is each for each in results)):
            tensor = _consumed(drawing, tensor)
        results.append(tensor)
    if len(results) > 1:
        drawing.features.add("several results")
    return results


def _in_one_dispatch(drawing, draw_op):
    """As a user who forms dispatches by hand would write it."""
    drawing.features.add("dispatch region")
    with drawing.redirected(lines := []):
        inner = _results(drawing, draw_op)
    results = [replace(each, name=drawing.name()) for each in inner]
    types = commas(f"{each.type}{{{drawing.dynamic_sizes(each.axes)}}}".removesuffix("{}") for each in inner)
    drawing.line(f"{commas(each.name for each in results)} = flow.dispatch.region -> ({types}) {{")
    end = f"flow.return {commas(each.name for each in inner)} : {commas(each.type for each in inner)}"
    drawing.line("\n".join([*lines, end, "}"]))
    return results


@np.errstate(all="ignore")  # Overflows and NaNs mark the elements that have no one right value.
def draw_program(seed, data_seed=0):
    """Programs of one `seed` have the same text and options, and differ in their inputs."""
    drawing = Drawing(seed, data_seed)
    is_attention = drawing.chance(0.7) or seed >= FIRST_SPELT_OUT
    if seed >= FIRST_LAYER:
        results = _results(drawing, draw_layer(drawing))
        options = {"target": drawing.choose(*MAIN_TARGETS, "gfx950", *NVIDIA_TARGETS, "sm_90a")}
        return Program(drawing.text(results), options, drawing.inputs, results, drawing.features)
    if seed >= FIRST_SPELT_OUT:
        results = _results(drawing, draw_spelt_out(drawing))
    else:
        draw_op = (draw_attention if is_attention else _draw_matmul)(drawing)
        results = (_in_one_dispatch if drawing.chance(0.15) else _results)(drawing, draw_op)
    options = {"target": drawing.choose(*MAIN_TARGETS)}
    if seed % 3 == 1:  # Not drawn, so that the other seeds keep their programs.
        options["target"] = NVIDIA_TARGETS[seed % 2]
    if level := drawing.choose(0, 0, 0, 1, 2, 3):
        options["iree_flags"] = [f"--iree-opt-level=O{level}"]
    if drawing.chance(0.08 if is_attention else 0.35):
        may_force = not is_attention and "unsigned operand" not in drawing.features  # It would be refused.
        options["kernel"] = drawing.choose("mma", "mma", "tile") if may_force else "tile"
    if is_attention and drawing.chance(0.1):
        options["disabled_passes"] = [drawing.choose(*_OPTIONAL_PASSES)]
    return Program(drawing.text(results), options, drawing.inputs, results, drawing.features)

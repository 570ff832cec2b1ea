"""Draws a layer of a model: a matmul with quantised weights or a long sum, and perhaps a norm behind it."""

import numpy as np
import views
from attentions import roundoff
from drawing import Axis, Tensor, is_float, rounded, shape_of
from support.arrays import arranged

# The numbers that the three low bits of an f4E2M1FN stand for.
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _picked(drawing, axes, element, numbers):
    return drawing.tensor_input(axes, element, drawing.arrays.choice(numbers, shape_of(axes)))


def _integers(drawing, axes, stored, is_signed):
    """The input, which is signless, and the numbers that it stands for."""
    count = 1 << int(stored[1:])
    tensor = _picked(drawing, axes, stored, np.arange(-count // 2, count // 2))
    return tensor, tensor.array if is_signed else tensor.array % count


def _mx_weights(drawing, axes, groups):
    """IREE takes no argument of an MX type, so both come as integers."""
    drawing.features.add("MXFP4")
    values, codes = _integers(drawing, axes, "i4", is_signed=False)
    scales = _picked(drawing, groups, "i8", [123, 124, 125, 126, 127, -128, -127])

    def widened(bits, stored, element):
        number = drawing.op(f"arith.bitcast {bits} : {stored} to {element}")
        return drawing.op(f"arith.extf {number} : {element} to f32")

    def body(value, scale):
        value, scale = widened(value, "i4", "f4E2M1FN"), widened(scale, "i8", "f8E8M0FNU")
        return drawing.op(f"arith.truncf {drawing.op(f'arith.mulf {value}, {scale} : f32')} : f32 to bf16")

    name = drawing.generic(axes, [values, scales], "bf16", body)
    numbers = np.take(_FP4, codes % 8) * np.where(codes < 8, 1, -1)
    return Tensor(name, axes, "bf16", numbers * arranged(2.0 ** (scales.array % 256 - 127), groups, axes))


def _scaled_weights(drawing, axes, groups, element):
    """`(weights - zero points) * scales`. The zero points are integers or floats, or there are none."""
    stored, sign = drawing.choose("i4", "i4", "i4", "i8", "i8", "f8E5M2"), drawing.choose("s", "u")
    zero_type = drawing.choose(None, element, None if is_float(stored) else stored)
    drawing.features.add(f"{stored} weights")
    if is_float(stored):
        weights = _picked(drawing, axes, stored, [-3, -1.25, -0.5, 0, 0.0625, 1, 7])
        numbers = weights.array
    else:
        weights, numbers = _integers(drawing, axes, stored, sign == "s")
    inputs = [weights, _picked(drawing, groups, element, np.arange(-8, 9) / 32)]
    if zero_type:
        drawing.features.add("zero points")
        if zero_type == stored:
            zeros, points = _integers(drawing, groups, stored, sign == "s")
        else:
            zeros = _picked(drawing, groups, element, np.arange(-16, 17) / 2)
            points = zeros.array
        inputs.append(zeros)
        numbers = rounded(numbers - arranged(points, groups, axes), element)

    def body(weight, scale, zero=None):
        if zero_type == stored:
            weight, zero = (drawing.op(f"arith.ext{sign}i {x} : {stored} to i32") for x in (weight, zero))
            difference = drawing.op(f"arith.subi {weight}, {zero} : i32")
            value = drawing.op(f"arith.sitofp {difference} : i32 to {element}")
        else:
            cast = "extf" if is_float(stored) else f"{sign}itofp"
            value = drawing.op(f"arith.{cast} {weight} : {stored} to {element}")
            value = drawing.op(f"arith.subf {value}, {zero} : {element}") if zero else value
        return drawing.op(f"arith.mulf {value}, {scale} : {element}")

    name = drawing.generic(axes, inputs, element, body)
    return Tensor(name, axes, element, rounded(numbers * arranged(inputs[1].array, groups, axes), element))


def _product(drawing, lhs, rhs, axes, summed):
    start = views.operand(drawing, axes, "f32") if drawing.chance(0.2) else drawing.filled(axes, "f32", 0)

    def combine(first, second, running):
        first, second = (drawing.op(f"arith.extf {x} : {lhs.element} to f32") for x in (first, second))
        return drawing.op(f"arith.addf {running}, {drawing.op(f'arith.mulf {first}, {second} : f32')} : f32")

    name = drawing.reduction([lhs, rhs], start, combine)
    left, right = (
        arranged(each.array, each.axes, (own, *summed)).reshape(own.size, -1)
        for each, own in zip((lhs, rhs), axes, strict=True)
    )
    # IREE may keep a dequantised weight in f32, and so round it less.
    error = 1e-5 if len(summed) == 1 else roundoff(lhs.element)
    slack = error * (np.abs(left) @ np.abs(right).T + np.abs(start.array))
    return Tensor(name, axes, "f32", left @ right.T + start.array, slack)


def _centred(drawing, source):
    """Less the sum or the largest of its row, as in a norm or a softmax."""
    drawing.features.add("norm")
    position = drawing.choose(0, 1, 1, 1)
    op, start, reduce = drawing.choose(("addf", 0, np.sum), ("maximumf", -np.inf, np.max))
    init = drawing.filled((source.axes[1 - position],), "f32", start)
    name = drawing.reduction([source], init, lambda x, y: drawing.op(f"arith.{op} {x}, {y} : f32"))
    rows = Tensor(name, init.axes, "f32", reduce(source.array, position))
    name = drawing.generic(
        source.axes, [source, rows], "f32", lambda x, y: drawing.op(f"arith.subf {x}, {y} : f32")
    )
    slack = source.slack + 1e-5 * np.abs(source.array)
    array = source.array - np.expand_dims(rows.array, position)
    return Tensor(name, source.axes, "f32", array, slack + reduce(slack, position, keepdims=True))


def draw_layer(drawing):
    m = Axis(drawing.choose(1, 3, 8, 8, 16, 33, 64, 130), drawing.chance(0.2))
    n, element = Axis(drawing.choose(16, 40, 64, 77, 128, 200)), drawing.choose("f16", "f16", "bf16")
    if drawing.chance(0.35):
        drawing.features.add("long sum")
        summed = (Axis(drawing.choose(1024, 2048, 3072, 4096, 4160)),)
        weights = views.random_input(drawing, drawing.shuffled((n, *summed)), element)
    else:
        is_mx = element == "bf16" and drawing.chance(0.5)
        within = Axis(32 if is_mx else drawing.choose(8, 24, 32, 32, 64, 128, 128))
        summed = (Axis(drawing.choose(2, 3, 4, 8, 16)), within)
        axes = drawing.choose((n, *summed), (n, *summed), (*summed, n))
        groups = drawing.shuffled((n, summed[0])) if is_mx or drawing.chance(0.8) else (n,)
        weights = (
            _mx_weights(drawing, axes, groups) if is_mx else _scaled_weights(drawing, axes, groups, element)
        )
    x = views.random_input(drawing, drawing.choose((m, *summed), (m, *summed), (*summed, m)), element)

    def draw_op():
        result = _product(drawing, x, weights, (m, n), summed)
        return [_centred(drawing, result) if drawing.chance(0.35) else result]

    return draw_op

"""Where a call's results lie, and which gradients are still to be summed once they are written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from layout_passes.pipelines.runtime.arrays import Result
from layout_passes.pipelines.runtime.memory import ArrayLayout, Shape, strides_like


def sink_terms(operands: Mapping[str, ArrayLayout], rows: Shape, head_axis: int) -> list[Result]:
    """The gradient of any sinks, which is written as a term for each row."""
    summed = tuple(axis for axis in range(len(rows)) if axis != head_axis)
    return [Result(operands["sinks"].shape, "float32", rows, summed)] if "sinks" in operands else []


def gradient_of(operand: ArrayLayout, shape: Shape, batch: Sequence[int], heads: int) -> Result:
    written = (*batch, shape[-3], heads // max(shape[-3], 1), *shape[-2:])
    result = summed_to(operand, (*shape[:-2], 1, *shape[-2:]), written)
    return result._replace(strides=strides_like(operand.shape, operand.strides, operand.shape))


def summed_to(operand: ArrayLayout, kept: Shape, written: Shape) -> Result:
    """The gradient of an operand, whose shape is `kept` once it has the rank of what is `written`."""
    summed = tuple(
        axis for axis, (size, wanted) in enumerate(zip(written, kept, strict=True)) if size > wanted
    )
    if summed and 0 not in written:
        return Result(operand.shape, operand.dtype, written, summed)
    return Result(operand.shape, operand.dtype, operand.shape)


def steps_of(result: Result, sizes: Sequence[int]) -> list[int]:
    """How many lines of a result lie between the steps of loops with these sizes.

    The loops are its dimensions but the last, where those of size 1 may be missing and the heads are two.
    """
    written = result.layout
    dimensions = zip(written.shape[:-1], written.strides, strict=False)
    pending = [(size, stride // written.shape[-1]) for size, stride in dimensions if size > 1]
    steps, left, step = [], 1, 1
    for size in reversed(sizes):
        if left == 1 and size > 1:
            left, step = pending.pop()
        steps.append(step if size > 1 else 1)
        left, step = left // size, step * size
    return steps[::-1]

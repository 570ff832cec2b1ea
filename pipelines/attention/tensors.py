"""What a call does to torch tensors before it runs, and when it has to go through PyTorch's dispatcher.

Torch is an extra, so it is not imported here: whoever has a tensor has imported it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from layout_passes.pipelines.attention.settings import Settings
from layout_passes.pipelines.runtime.arrays import is_tensor
from layout_passes.pipelines.runtime.memory import Shape

__all__ = [
    "autocast",
    "is_watched",
    "leading_shape",
    "needs_gradient",
    "needs_operator",
    "seeds_shape",
    "stands_in",
    "with_seeds",
]

_CAST_INPUTS = ("query", "key", "value", "attn_mask")
# Subclasses that hand an operator plain tensors in their place, or only record it.
_STAND_INS = frozenset({"FakeTensor", "FunctionalTensor", "DTensor", "AsyncCollectiveTensor"})


def stands_in(array: Any) -> bool:
    """Whether it is a tensor with a shape and strides, but with no memory of its own to read."""
    if not is_tensor(array):
        return False
    functorch = sys.modules["torch"]._C._functorch
    is_wrapper = functorch.is_functorch_wrapped_tensor(array) or functorch.is_legacy_batchedtensor(array)
    return bool(is_wrapper or array.is_meta or type(array).__name__ in _STAND_INS)


def is_watched() -> bool:
    """Whether torch is tracing, transforming or recording what this thread does."""
    torch = sys.modules["torch"]
    state = torch._C
    return bool(
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or (state._is_torch_function_mode_enabled() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
    )


def needs_operator(arrays: Iterable[Any]) -> bool:
    """Whether torch has to see the call. Otherwise it is quicker to launch the kernels directly."""
    return is_watched() or any(map(stands_in, arrays))


def needs_gradient(arrays: Iterable[Any]) -> bool:
    return sys.modules["torch"].is_grad_enabled() and any([getattr(x, "requires_grad", 0) for x in arrays])


def autocast(inputs: dict[str, Any]) -> dict[str, Any]:
    """As PyTorch casts the inputs of its own attention. An fp8 cache and the sinks stay as they are."""
    torch, kind = sys.modules["torch"], "cuda" if inputs["query"].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return inputs
    dtype, castable = torch.get_autocast_dtype(kind), (torch.float16, torch.bfloat16, torch.float32)
    return {
        name: x.to(dtype) if name in _CAST_INPUTS and is_tensor(x) and x.dtype in castable else x
        for name, x in inputs.items()
    }


def leading_shape(shapes: Sequence[Shape], enable_gqa: bool) -> Shape:
    """The batch sizes and heads of a dense call's output, from the shapes of query, key and value.

    It checks nothing, and so takes symbolic sizes.
    """
    leading = []
    for axis in range(-max(map(len, shapes)), -2):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
        varying = [size for size in sizes if size != 1]
        leading.append(sizes[0] if (enable_gqa and axis == -3) or not varying else varying[0])
    return tuple(leading)


def seeds_shape(arrays: Mapping[str, Any], enable_gqa: bool) -> Shape:
    """Each head of each batch entry has a seed, where the output has its rows."""
    shapes = [tuple(arrays[name].shape) for name in ("query", "key", "value")]
    if "cu_seq_q" in arrays:
        return (1, *shapes[0][1:2], 1)
    return (*leading_shape(shapes, enable_gqa), 1, 1)


def with_seeds(inputs: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The seeds are drawn on the tensors' device, so that a captured graph draws new ones in each replay."""
    torch, shape = sys.modules["torch"], seeds_shape(inputs, settings.enable_gqa)
    return {**inputs, "seeds": torch.randint(1 << 62, shape, device=inputs["query"].device)}

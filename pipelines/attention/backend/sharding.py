"""How DTensor may split the operators: by batch entries, or by heads. Importing this registers the rules.

DTensor itself moves any tensor that is split another way, and sums the gradient of one that is shared.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from layout_passes.pipelines.attention.backend.arguments import SIGNATURES, Signature
from layout_passes.pipelines.attention.backend.operators import operator_of
from layout_passes.pipelines.attention.inputs import MATRICES
from layout_passes.pipelines.attention.packed import TABLES
from layout_passes.pipelines.attention.tensors import leading_shape
from layout_passes.pipelines.attention.variant import ROW_STATISTICS
from layout_passes.pipelines.runtime.memory import Shape

__all__ = ["on_one_mesh"]

_HEADS = -3  # Of a dense call's query. The batch lies before.


def on_one_mesh(inputs: dict[str, Any]) -> dict[str, Any]:
    """A plain tensor counts as the same on every rank. The seeds may differ, so the ranks agree on some."""
    mesh = next(each.device_mesh for each in inputs.values() if isinstance(each, DTensor))
    everywhere = [Replicate()] * mesh.ndim

    def distributed(name: str, tensor: Any) -> Any:
        if name == "seeds":
            drawn = DTensor.from_local(tensor, mesh, [Partial("max")] * mesh.ndim, run_check=False)
            return drawn.redistribute(mesh, everywhere)
        return DTensor.from_local(tensor, mesh, everywhere, run_check=False)

    inputs = {name: x if isinstance(x, DTensor) else distributed(name, x) for name, x in inputs.items()}
    if "cu_seq_q" in inputs or _stay_in_place(*(inputs[name] for name in MATRICES)):
        return inputs
    # A shard that DTensor has moved is contiguous, whatever strides the whole claims. Results follow both.
    return {name: x.contiguous() if name in MATRICES else x for name, x in inputs.items()}


def _stay_in_place(query: Any, key: Any, value: Any) -> bool:
    splits = [each for each in query.placements if not each.is_replicate()]
    return query.placements == key.placements == value.placements and all(
        each.is_shard()
        and each.dim < query.ndim - 2
        and _is_splittable({x.shape[each.dim] for x in (query, key, value)}, query.device_mesh.shape)
        for each in splits
    )


def _rules(signature: Signature, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """Each is the placements of the results and of the arguments, along one dimension of the mesh."""
    invocation = signature.invocation(arguments)
    mesh = invocation.inputs["query"].mesh.shape
    invocation = invocation._replace(inputs={name: x.tensor_meta for name, x in invocation.inputs.items()})
    shapes = {name: tuple(spec.shape) for name, spec in invocation.inputs.items()}
    matrices = [shapes[name] for name in MATRICES]
    enable_gqa = invocation.recipe.settings.enable_gqa
    if signature.is_packed:
        shapes = {"output": shapes["query"], "lse": shapes["query"][1::-1]} | shapes
        axes = [_HEADS] if shapes["query"][1] > 1 else []
    else:
        rows = (*leading_shape(matrices, enable_gqa), shapes["query"][-2])
        shapes = {"output": (*rows, shapes["value"][-1]), "lse": rows, "lse_rest": rows} | shapes
        axes = [axis for axis in range(-1 - len(rows), -2) if rows[axis + 1] > 1]
    has_heads = signature.is_packed or enable_gqa or len(shapes["output"]) > 3

    def rule(places: Mapping[str, int | None], shared_result: Any) -> tuple[list[Any], list[Any]]:
        def placed(name: str, otherwise: Any) -> Any:
            return otherwise if places.get(name) is None else Shard(places[name])

        given = invocation.result_names()
        results = [
            placed(name, shared_result) if name in given else Replicate() for name in signature.results
        ]
        tensors = [
            placed(name, Replicate()) if name in invocation.inputs else None for name in signature.tensors
        ]
        return results, tensors + [None] * (len(arguments) - len(tensors))

    rules = [rule({}, Replicate())]
    for axis in axes:
        places = {
            name: _place(name, shape, axis, signature.is_packed, has_heads) for name, shape in shapes.items()
        }
        sizes = {shapes[name][place] for name, place in places.items() if place is not None}
        if _is_splittable(sizes, mesh):
            rules.append(rule(places, Partial()))
    return rules


def _place(name: str, shape: Shape, axis: int, is_packed: bool, has_heads: bool) -> int | None:
    """The dimension of a tensor that runs along an axis of a dense query. None if it is broadcast there."""
    if name in TABLES:
        return None
    if name in ("sinks", "k_scale", "v_scale"):
        own = -1 if has_heads and axis == _HEADS else None
    elif name == "alibi_slopes":
        own = axis + 2 - (not has_heads)
    elif is_packed:
        own = -2  # Heads come before the head size, and in a row statistic before the tokens.
    else:
        own = axis + (name in ROW_STATISTICS)
    return len(shape) + own if own is not None and len(shape) >= -own and shape[own] > 1 else None


def _is_splittable(counts: set[int], mesh: Shape) -> bool:
    """Whether each rank would get whole groups of heads, along whichever dimensions of the mesh it is split.

    DTensor never makes more parts than there are heads.
    """
    subsets = (each for length in range(len(mesh)) for each in itertools.combinations(mesh, length + 1))
    parts = [count for count in map(math.prod, subsets) if count <= min(counts)]
    return len(counts) == 1 or all(heads % count == 0 for heads in counts for count in parts)


for _signature in SIGNATURES:
    register_sharding(operator_of(_signature))(partial(_rules, _signature))

"""Gives each dimension of a traced kernel its role, and sums the kernel up as a `Problem`.

Attention stores `out[b, m, n] = sum over s of weights(sum over h of q[b, m, h] * k[b, s, h]) * v[b, s, n]`:

    contraction   own       other   reduced      produced
    inner         q         k       h: head      s: stream
    outer         weights   v       s: stream    n: columns

The *stream* is what the outer contraction sums over, and a workgroup walks along it. The *rows* are `m`,
which only own operands have. What is left, `b`, is the batch. A matmul is an outer contraction alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.formula.accesses import check_accesses
from layout_passes.formula.bands import separate_bounds
from layout_passes.formula.dropout import without_dropout
from layout_passes.formula.expr import (
    ALWAYS,
    CONTRACT,
    WEIGHTS,
    Expr,
    Unsupported,
    compare,
    constant,
    dim,
    select,
)
from layout_passes.formula.kernel_trace import Store
from layout_passes.formula.lengths import length_of_rows, length_of_stream
from layout_passes.formula.merging import merge_dims, merge_groups
from layout_passes.formula.packing import (
    in_whole_bytes,
    with_plain_quotients,
)
from layout_passes.formula.polynomial import Polynomial, largest_of, strides_of
from layout_passes.formula.terms import Term, run_of, term_of, tile_of, with_packing
from layout_passes.formula.workload import (
    density_of,
    extent_of,
    is_function,
    is_reduction,
    mask_bytes_of,
    work_of,
)
from layout_passes.ir.dag import reachable
from layout_passes.planning.limits import LARGEST_HEAD
from layout_passes.planning.problem import (
    COLUMNS,
    ONE,
    ROWS,
    STREAM,
    Problem,
    Tile,
)


@dataclass(frozen=True)
class Structure:
    """A kernel that can be tiled. `dims` maps the problem's names to dimensions."""

    problem: Problem
    dims: dict[str, Expr]
    batch: tuple[Expr, ...]  # One workgroup for each value.
    repeats: tuple[Expr, ...]  # Reduced one value at a time, around the stream.
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    lengths: dict[str, Expr] = field(default_factory=dict)  # Where a dimension ends before its size.
    kept_weights: Expr = ALWAYS  # Where dropout leaves a softmax's weight.

    def widened(self) -> Structure:
        """With operands that are unpacked as they are loaded."""
        terms = tuple(
            replace(term, product=term.product.widened(), packed=(None, None)) for term in self.terms
        )
        return replace(self, problem=self.problem.widened(), terms=terms)

    def loads(self) -> list[Expr]:
        """Every place in memory that is read or written."""
        roots = [root for store in self.stores for root in (store.value, store.target, store.kept)]
        roots += [self.kept_weights]
        roots += [each.load for term in self.terms for each in term.packed if each]
        return [node for node in reachable(roots, lambda node: node.operands) if node.op == "load"]

    def score_inputs(self) -> list[tuple[Expr, tuple[str, str]]]:
        """The strided loads that go into the scores and vary along the stream, each with its dimensions."""
        plane = [self.dims[ROWS], self.dims[STREAM]]
        nodes = (node for each in _scores(self.terms)[0] for node in each.nodes(is_reduction))
        loads = (node for node in dict.fromkeys(nodes) if node.op == "load" and plane[1] in node.dims)
        strided = (load for load in loads if strides_of(load.args[0], plane) is not None)
        return [(load, (ROWS if plane[0] in load.dims else ONE, STREAM)) for load in strided]

    @property
    def is_in_place(self) -> bool:
        written = {store.target.detail for store in self.stores}
        return any(n.op == "load" and n.detail in written for s in self.stores for n in s.value.nodes())

    def stored_dims(self, store: Store) -> tuple[str, ...]:
        """The tile that a store writes: rows, and the columns that it or its value has."""
        named = [name for name in self.problem.columns if self.dims[name] in store.dims]
        used = [t.product.produced for t in self.terms if t.node in _outermost([store.value])]
        if len({*named, *used}) > 1:
            raise Unsupported("one result combines products with different columns")
        return (ROWS, *{*named, *used})


def structure_of(stores: Sequence[Store], hardware: Hardware, swapped: bool = False) -> Structure:
    """If a matmul is `swapped`, its rows are those of its second operand. Raises Unsupported."""
    stores, kept_weights = without_dropout(merge_dims(list(stores)))
    if _is_quantised(stores):
        stores = merge_groups([replace(each, value=with_plain_quotients(each.value)) for each in stores])
    stores = [replace(each, value=in_whole_bytes(each.value)) for each in stores]
    outer = _outermost(store.value for store in stores)
    if not outer:
        raise Unsupported("it has no contraction")
    reductions = [n for store in stores for n in store.value.nodes(is_reduction) if is_reduction(n)]
    weights = {
        n for node in outer for arg in node.args[:2] for n in arg.nodes(is_reduction) if n.op == WEIGHTS
    }
    softmaxes = {node.args for node in [*weights, *reductions] if node.op != CONTRACT}
    if len({node.reduced for node in reductions}) > 1 or len(softmaxes) > 1:
        raise Unsupported("its reductions do not share one loop")
    if softmaxes and any(node.args[0].op != WEIGHTS for node in outer):
        raise Unsupported("it has a contraction beside its attention")
    stream = max(reversed(outer[0].reduced), key=lambda each: _preference(each, outer[0].args[:2]))
    repeats = tuple(each for each in outer[0].reduced if each != stream)
    sides = [node.args[1::-1] if _outermost([node.args[1]]) else node.args[:2] for node in outer]
    inner = _outermost(own.args[0] if own.op == WEIGHTS else own for own, _ in sides)
    inner_sides = [node.args[1::-1] if stream in node.args[0].dims else node.args[:2] for node in inner]
    operands = [other for _, other in sides] + [operand for pair in inner_sides for operand in pair]
    if any(operand.has_reduction for operand in operands):
        raise Unsupported("its contractions are nested more than two deep")
    if any(len(node.reduced) > 1 for node in inner):
        raise Unsupported("its head is spread over several dimensions of dynamic size")
    if any(not own.dims.isdisjoint(outer[0].reduced) for own, _ in inner_sides):
        raise Unsupported("both operands of its first contraction vary along the keys")

    parallel = list(dict.fromkeys(each for store in stores for each in store.dims))
    if not inner:
        sides = [_dots_as_product(node, own, other) for node, (own, other) in zip(outer, sides, strict=True)]
        sides = [pair[::-1] if swapped else pair for pair in sides]
    streamed = frozenset().union(*(other.dims for _, other in [*sides, *inner_sides]))
    owns = [own for own, _ in inner_sides or sides]
    dims = {
        ROWS: _pick(ROWS, parallel, lambda d: d not in streamed and any(d in o.dims for o in owns)),
        STREAM: stream,
    }
    terms = []
    for node, (own, other) in zip(inner, inner_sides, strict=True):
        head = _name(dims, "head", node.reduced[0])
        largest = largest_of(dims[head].size)
        if largest is None or largest > LARGEST_HEAD:
            raise Unsupported(f"its head size is dynamic without a bound, or above {LARGEST_HEAD}")
        own = _as_one_row(own, dims[ROWS]) if hardware.async_flops_per_cycle else own
        terms.append(term_of(node, own, other, head, STREAM, dims, hardware))
    fixed = frozenset().union(*(own.dims for own, _ in sides))
    for node, (own, other) in zip(outer, sides, strict=True):
        column = _pick("columns", parallel, lambda d: d in other.dims and d not in fixed)  # noqa: B023
        if not inner:
            own, other = _as_one_row(own, dims[ROWS]), _as_one_row(other, column)
        term = term_of(node, own, other, STREAM, _name(dims, COLUMNS, column), dims, hardware)
        terms.append(term if inner else with_packing(term, dims, hardware))
    if any(term.product.own for term in terms[len(inner) :]) and inner:
        raise Unsupported("it has a contraction beside its chain of contractions")
    batch = tuple(each for each in parallel if each not in dims.values())
    structure = _with_problem(dims, batch, repeats, tuple(terms), tuple(stores))
    if STREAM in structure.lengths:
        terms = [_cut_at_length(term, structure) for term in terms]
        structure = _with_problem(dims, batch, repeats, tuple(terms), tuple(stores))
    problem = replace(structure.problem, is_swapped=swapped and not inner)
    if kept_weights != ALWAYS:
        problem = replace(problem, has_score_function=True)
    structure = replace(structure, problem=problem, kept_weights=kept_weights)
    check_accesses(structure)
    return structure


def _cut_at_length(term: Term, structure: Structure) -> Term:
    """Loads in runs along the stream do not stop at its length, so such values are zeroed in registers."""
    stream, product = structure.dims[STREAM], term.product
    if product.gives_scores or product.other.minor != 0 or product.other.run == 1:
        return term
    other = select(
        compare(stream, "slt", structure.lengths[STREAM]), term.other, constant(0, term.other.type)
    )
    tile = replace(product.other, is_copy=False, is_plane=False)
    return replace(term, other=other, product=replace(product, other=tile))


def _is_quantised(stores: Sequence[Store]) -> bool:
    """Whether it is a matmul with an operand that is computed from narrower elements."""
    operands = [each for node in _outermost(store.value for store in stores) for each in node.args[:2]]
    if any(each.has_reduction for each in operands):
        return False
    loads = ((node, each) for each in operands for node in each.nodes() if node.op == "load")
    return any(
        load.is_integer > each.is_integer or bits_of(load.type) < bits_of(each.type) for load, each in loads
    )


def swapped_structure(structure: Structure, hardware: Hardware) -> Structure | None:
    """That of the transposed product, if this is a matmul that can be tiled so too."""
    if structure.problem.is_chain or structure.problem.is_dots:
        return None
    try:
        return structure_of(structure.stores, hardware, swapped=True)
    except Unsupported:
        return None


def _as_one_row(operand: Expr, across: Expr) -> Expr:
    """A vector, or a single query, as a matrix, to be copied like any tile. Any aligned stride will do."""
    if operand.op != "load" or across.size.number != 1:
        return operand
    return Expr("load", operand.type, [operand.args[0] + across * 16, operand.args[1]], operand.detail)


def _dots_as_product(node: Expr, own: Expr, other: Expr) -> tuple[Expr, ...]:
    """Dot products have no rows, as both operands vary along every dimension. `(a * b) . 1` has."""
    if own.dims == other.dims and not own.dims.issubset(node.reduced):
        return own.to(node.type) * other.to(node.type), constant(1, node.type)
    return own, other


def _with_problem(
    dims: dict[str, Expr],
    batch: tuple[Expr, ...],
    repeats: tuple[Expr, ...],
    terms: tuple[Term, ...],
    stores: tuple[Store, ...],
) -> Structure:
    extents = tuple((name, extent_of(each.size)) for name, each in dims.items())
    terms = tuple(_with_twin(term, terms, dims) for term in terms)
    products = tuple(term.product for term in terms)
    draft = Structure(Problem(extents, products, ()), dims, batch, repeats, terms, stores)
    shapes = [(store, draft.stored_dims(store)) for store in stores]
    tiles = (_result(store, (ROWS, names[1]), dims, stores) for store, names in shapes if len(names) == 2)
    results = tuple(tiles)
    (scores, softmax), plane = _scores(terms), [dims[ROWS], dims[STREAM]]
    result_plane = [dims[ROWS], dims[terms[-1].product.produced]]
    bands = [separate_bounds(each, -math.inf if softmax else 0, plane)[0] for each in scores]
    bounds = bands[0] if bands else []
    common = [bound for bound in bounds if all(bound in band for band in bands)]
    lengths = {ROWS: length_of_rows(plane[0], stores), STREAM: length_of_stream(plane[1], common)}
    problem = Problem(
        extents,
        products,
        results,
        batch=math.prod(each.size.number or 8 for each in batch),
        repeats=math.prod(each.size.number or 8 for each in repeats),
        softmax=softmax,
        mask_bytes=mask_bytes_of(scores, plane),
        density=density_of(bounds, plane),
        batch_is_dynamic=any(each.size.number is None for each in batch),
        result_work=0 if scores else work_of(stores),
        result_input_bytes=0 if scores else mask_bytes_of([store.value for store in stores], result_plane),
        is_dots=len(terms) == 1 and terms[0].other.number == 1,
        has_score_function=any(
            is_function(node) for each in scores if softmax for node in each.nodes(is_reduction)
        ),
        is_ragged=lengths[STREAM] is not None,
        score_inputs=tuple(_score_input(load, names, dims) for load, names in draft.score_inputs()),
    )
    found = {name: length for name, length in lengths.items() if length is not None}
    return Structure(problem, dims, batch, repeats, terms, stores, found)


def _result(store: Store, names: tuple[str, str], dims: dict[str, Expr], stores: Sequence[Store]) -> Tile:
    tile = tile_of(store.target, names, dims)
    if store.kept == ALWAYS:
        return tile
    # Of results that may not be stored, only the first is worth a buffer. And a length may cut a run.
    is_plane = tile.is_plane and store == stores[0] and tile.page is None
    return replace(tile, is_plane=is_plane, run=tile.run if tile.minor else 1)


def _with_twin(term: Term, terms: Sequence[Term], dims: dict[str, Expr]) -> Term:
    """A backward pass multiplies by K along its head for the scores, and along its keys for dQ."""
    columns = dims[term.product.produced]
    for index, earlier in enumerate(terms if term.product.own is None and term.product.other.is_copy else ()):
        head = dims[earlier.product.reduced]
        if earlier.product.gives_scores and earlier.product.other.is_copy and head.size == columns.size:
            ours, theirs = (load.substitute({columns: head}) for load in (term.other, earlier.other))
            if ours.detail == theirs.detail and not Polynomial.of(ours.args[0] - theirs.args[0]).terms:
                return replace(term, product=replace(term.product, twin=index))
    return term


def _score_input(load: Expr, names: tuple[str, str], dims: dict[str, Expr]) -> Tile:
    if names[0] == ROWS:
        return tile_of(load, names, dims)
    return Tile(names, load.type, 1, run_of(load, [dims[STREAM]])[1])


def key_mask_bytes(structure: Structure) -> int:
    """Of a softmax's masks and biases that are the same for every row, for each key."""
    scores, softmax = _scores(structure.terms)
    return mask_bytes_of(scores, [structure.dims[STREAM]]) - structure.problem.mask_bytes if softmax else 0


def _scores(terms: Iterable[Term]) -> tuple[list[Expr], bool]:
    """What other products feed to the outer ones, and whether a softmax lies between."""
    chained = [term.own for term in terms if term.product.own is None]
    softmax = any(own.op == WEIGHTS for own in chained)
    return [own.args[0] if softmax else own for own in chained], softmax


def _outermost(formulas: Iterable[Expr]) -> list[Expr]:
    """The contractions in `formulas` that are inside no other reduction."""
    found = (node for formula in formulas for node in formula.nodes(is_reduction))
    return list(dict.fromkeys(node for node in found if node.op == CONTRACT))


def _preference(each: Expr, operands: Sequence[Expr]) -> int:
    return extent_of(each.size).typical if all(each in o.dims or o.op == WEIGHTS for o in operands) else 0


def _pick(name: str, dims: Sequence[Expr], fits: Callable[[Expr], bool]) -> Expr:
    """The longest dimension that fits, the innermost among equals, or a new one of size 1."""
    fitting = [each for each in reversed(dims) if fits(each)]
    return max(fitting, key=lambda each: extent_of(each.size).typical, default=dim(name, constant(1)))


def _name(dims: dict[str, Expr], stem: str, each: Expr) -> str:
    names = (f"{stem}{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if dims.setdefault(name, each) == each)

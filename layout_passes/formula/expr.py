"""Scalar formulas. One describes any element of a tensor, whatever ops computed it."""

from __future__ import annotations

import math
import operator
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

from iree.compiler.dialects.arith import CmpFPredicate, CmpIPredicate

from layout_passes.dialect.hardware import bits_of
from layout_passes.ir.dag import fold, reachable

_T = TypeVar("_T")

# These ops bind the dimensions among their arguments, as a sum binds its index.
CONTRACT, ROW_MAX, ROW_SUM = "contract", "row_max", "row_sum"
# exp(scores - row_max), which still depends on the dimensions that it takes the maximum over.
WEIGHTS = "weights"
# Any other, in a kernel without a contraction. Its detail names the op that combines two terms.
REDUCE = "reduce"
REDUCTIONS = frozenset({CONTRACT, REDUCE, ROW_MAX, ROW_SUM, WEIGHTS})
# Its first argument's value, in the layout of its second, which is a contraction that the value ignores.
FIRST = "first"
# One of the narrow integers that its first argument is made of. The second counts them from the lowest bits.
FIELD = "field"
INTEGER_CASTS = frozenset(
    f"arith.{name}" for name in ("index_cast", "index_castui", "extsi", "extui", "trunci")
)
ZERO_EXTENSIONS = frozenset({"arith.index_castui", "arith.extui"})
FLOAT_CASTS = frozenset({"arith.extf", "arith.truncf"})
INTEGER_OPS = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}


class Unsupported(Exception):
    """The kernel is not one that formulas can describe or the planner can tile. The text says why."""


@dataclass(frozen=True, eq=False)
class Source:
    """A value of the IR that a formula reads. For an integer, the rest says what is known of it, unsigned."""

    number: int
    value: Any = field(repr=False)
    divisor: int = 1
    least: int = 0
    largest: int | None = None


class Expr:
    """A scalar op on formulas, or a `dim`, `constant`, `scalar`, `load`, `extract`, `size` or reduction.

    Equal formulas are one object, so comparing two takes no longer for being deep.
    """

    __slots__ = ("__weakref__", "_analyses", "args", "detail", "dims", "has_reduction", "key", "op", "type")
    _existing: ClassVar[weakref.WeakValueDictionary[Hashable, Expr]] = weakref.WeakValueDictionary()

    op: str
    type: str
    args: tuple[Expr, ...]
    detail: Any
    key: int
    dims: frozenset[Expr]
    has_reduction: bool
    _analyses: dict[Hashable, Any]

    def __new__(cls, op: str, type: str, args: Iterable[Expr] = (), detail: Hashable = None) -> Expr:
        args = tuple(args)
        # As text, 0.0 differs from -0.0, and NaN equals NaN.
        identity = (op, type, args, repr(detail) if op == "constant" else detail)
        if (existing := cls._existing.get(identity)) is not None:
            return existing
        self = super().__new__(cls)
        self.op, self.type, self.args, self.detail, self._analyses = op, type, args, detail, {}
        # Python's own hashes vary between runs, and the generated code must not. It follows the order
        # of these keys, so even renaming a `detail`'s class reorders some address arithmetic.
        self.key = zlib.crc32(repr((op, type, [arg.key for arg in args], detail)).encode())
        dims = frozenset([self]) if op == "dim" else frozenset().union(*(arg.dims for arg in args))
        self.dims = dims - set(self.reduced) if op in REDUCTIONS - {WEIGHTS} else dims
        self.has_reduction = op in REDUCTIONS or any(arg.has_reduction for arg in args)
        cls._existing[identity] = self
        return self

    def __hash__(self) -> int:
        return self.key

    def __repr__(self) -> str:
        return (
            f"{self.op}({', '.join(map(repr, self.args)) if self.op != 'dim' and self.args else self.detail})"
        )

    @property
    def is_integer(self) -> bool:
        return self.type.startswith("i")

    @property
    def operands(self) -> tuple[Expr, ...]:
        """What its value is computed from. A `dim` has its size for an argument, but no operand."""
        return () if self.op == "dim" else self.args

    @property
    def size(self) -> Expr:
        """The extent of a `dim`."""
        return self.args[0]

    @property
    def reduced(self) -> tuple[Expr, ...]:
        """The dimensions that a reduction runs over."""
        return self.args[2 if self.op == CONTRACT else 1 :]

    @property
    def number(self) -> Any:
        """The value of a constant, and None for anything else."""
        return self.detail if self.op == "constant" else None

    def nodes(self, stop: Callable[[Expr], bool] = lambda _: False) -> Iterator[Expr]:
        """Every distinct subformula, parents first, without looking inside those that `stop` accepts."""
        return reachable([self], lambda node: () if stop(node) else node.operands)

    def analysed(
        self, rule: Callable[[Expr, list[_T]], _T], operands: Callable[[Expr], Sequence[Expr]]
    ) -> _T:
        """What `rule` makes of a node and of its results for the node's `operands`. Each node keeps it."""

        def combine(node: Expr, results: list[_T]) -> _T:
            result = node._analyses[rule] = rule(node, results)
            return result

        return fold(self, operands, combine, lambda node: node._analyses.get(rule))

    def rewrite(self, replace: Callable[[Expr], Expr | None]) -> Expr:
        """Replaces the outermost subformulas for which `replace` gives a result, and simplifies."""

        def rebuilt(node: Expr, args: list[Expr]) -> Expr:
            is_same = tuple(args) == node.operands
            return node if is_same else _folded(Expr(node.op, node.type, args, node.detail))

        return fold(self, lambda node: node.operands, rebuilt, replace)

    def transform(self, rule: Callable[[Expr], Expr]) -> Expr:
        """Replaces each node with what `rule` makes of it, from the leaves up. Nothing is simplified."""

        def rebuilt(node: Expr, args: list[Expr]) -> Expr:
            return rule(Expr(node.op, node.type, args, node.detail) if args else node)

        return fold(self, lambda node: node.operands, rebuilt)

    def substitute(self, replacements: Mapping[Expr, Expr]) -> Expr:
        return self.rewrite(replacements.get)

    def __add__(self, other: Expr | int) -> Expr:
        return self._arithmetic("add", other)

    def __sub__(self, other: Expr | int) -> Expr:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self._arithmetic("mul", other)

    def _arithmetic(self, name: str, other: Expr | float) -> Expr:
        peer = other if isinstance(other, Expr) else constant(other, self.type)
        return apply(f"arith.{name}{'i' if self.is_integer else 'f'}", self.type, self, peer)

    def to(self, type: str) -> Expr:
        """A float converted to another float type, or a signed integer to another integer type."""
        if type == self.type:
            return self
        if bits_of(type) == bits_of(self.type) and not type.startswith("i"):
            return self.to("f32").to(type)
        widen = bits_of(type) > bits_of(self.type)
        names = ("trunci", "extsi") if type.startswith("i") else ("truncf", "extf")
        return apply(f"arith.{names[widen]}", type, self)


def dim(name: str, size: Expr) -> Expr:
    return Expr("dim", "index", [size], name)


def constant(number: float, type: str = "index") -> Expr:
    """An integer wraps to its type. It is kept signed, but for an i1, which is 0 or 1."""
    if not type.startswith("i"):
        return Expr("constant", type, (), float(number))
    return Expr("constant", type, (), int(number) & 1 if type == "i1" else wrapped(int(number), type))


def wrapped(number: int, type: str) -> int:
    """The signed value of the bits of `number` that fit in `type`."""
    half = 1 << (bits_of(type) - 1)
    return (number + half) % (2 * half) - half


def apply(op: str, type: str, *args: Expr, **attributes: IntEnum) -> Expr:
    """An MLIR op by its name. Its attributes are members of IREE's enums, such as `CmpIPredicate.sle`."""
    return _folded(Expr(op, type, args, tuple(sorted(attributes.items()))))


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    return apply("arith.select", chosen.type, condition, chosen, otherwise)


def negate(condition: Expr) -> Expr:
    return apply("arith.xori", "i1", condition, constant(1, "i1"))


def laid_out_like(value: Expr, contractions: Sequence[Expr]) -> Expr:
    """`value`, made to mention one of `contractions` if it does not. Only they give a tile a layout."""
    is_free = contractions and set(contractions).isdisjoint(value.nodes())
    return Expr(FIRST, value.type, [value, contractions[0]]) if is_free else value


def both(first: Expr, second: Expr) -> Expr:
    return apply("arith.andi", "i1", first, second)


def compare(left: Expr, relation: str, right: Expr | int) -> Expr:
    """`relation` is a predicate of `arith.cmpi`, such as "sle"."""
    peer = right if isinstance(right, Expr) else constant(right, left.type)
    return apply("arith.cmpi", "i1", left, peer, predicate=CmpIPredicate[relation])


def relation_of(comparison: Expr) -> str:
    """The predicate of an `arith.cmpi`, such as "sle"."""
    return str(dict(comparison.detail)["predicate"].name)


def at_least_zero(integer: Expr) -> Expr:
    return compare(integer, "sge", 0)


def is_zero(number: Expr) -> Expr:
    """For a float."""
    return apply("arith.cmpf", "i1", number, constant(0, number.type), predicate=CmpFPredicate.OEQ)


def as_flag(integer: Expr) -> Expr:
    """A boolean, which is a byte where it was loaded from memory."""
    return integer if integer.type == "i1" else apply("arith.trunci", "i1", integer)


_NEUTRAL = {"arith.addi": 0, "arith.subi": 0, "arith.muli": 1, "arith.mulf": 1.0, "arith.addf": 0.0}


ALWAYS = constant(1, "i1")


def _folded(node: Expr) -> Expr:
    op, args = node.op, node.args
    numbers = [arg.number for arg in args]
    if op in INTEGER_OPS and node.type == "index" and None not in numbers:
        return constant(INTEGER_OPS[op](*numbers))
    if op == "arith.muli" and 0 in numbers:
        return constant(0, node.type)
    if op in _NEUTRAL and numbers[1] == _NEUTRAL[op]:
        return args[0]
    if op in _NEUTRAL and op != "arith.subi" and numbers[0] == _NEUTRAL[op]:
        return args[1]
    if op == "arith.select" and numbers[0] is not None:
        return args[1] if numbers[0] else args[2]
    if op == "arith.select" and node.type == "i1" and set(numbers[1:]) == {0, 1}:
        return args[0] if numbers[1] else negate(args[0])
    if node.type == "i1" and op in ("arith.andi", "arith.ori", "arith.xori"):
        return _folded_logic(node)
    cuts_extension = op == "arith.trunci" and args[0].op in ("arith.extui", "arith.extsi")
    if cuts_extension and args[0].args[0].type == node.type:
        return args[0].args[0]
    if op in FLOAT_CASTS and numbers[0] is not None:
        stays_infinite = math.isinf(numbers[0]) and not node.type.startswith("f8")
        exact = op == "arith.extf" or numbers[0] == 0 or stays_infinite
        return constant(numbers[0], node.type) if exact else node
    if op in FLOAT_CASTS and args[0].op == "arith.select" and any(a.op == "constant" for a in args[0].args):
        # A mask is easier to see with its select outermost.
        condition, *arms = args[0].args
        return select(condition, *(_folded(Expr(op, node.type, [arm], node.detail)) for arm in arms))
    return node


def _folded_logic(node: Expr) -> Expr:
    for known, other in (node.args, node.args[::-1]):
        if known.number is None:
            continue
        if node.op != "arith.xori":
            return other if bool(known.number) == (node.op == "arith.andi") else known
        if other.number is not None:
            return constant(bool(known.number) != bool(other.number), "i1")
        if not known.number:
            return other
    return node

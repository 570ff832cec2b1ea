"""Scalar formulas. One describes any element of a tensor, whatever ops computed it."""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from layout_passes.dialect.hardware import bits_of

__all__ = ["Expr", "Source", "Unsupported", "apply", "constant", "dim", "select"]

# These ops bind the dimensions among their arguments, as a sum binds its index.
CONTRACT, ROW_MAX, ROW_SUM = "contract", "row_max", "row_sum"
# exp(scores - row_max), which still depends on the dimensions that it takes the maximum over.
WEIGHTS = "weights"
REDUCTIONS = frozenset({CONTRACT, ROW_MAX, ROW_SUM, WEIGHTS})
INTEGER_CASTS = frozenset(
    f"arith.{name}" for name in ("index_cast", "index_castui", "extsi", "extui", "trunci")
)
FLOAT_CASTS = frozenset({"arith.extf", "arith.truncf"})


class Unsupported(Exception):
    """The kernel is not one that formulas can describe or the planner can tile. The text says why."""


@dataclass(frozen=True)
class Source:
    """A value of the IR that a formula reads, with what is known of it if it is an integer."""

    number: int
    value: Any = field(compare=False, repr=False)
    divisor: int = 1
    least: int = 0
    largest: int | None = None


class Expr:
    """An MLIR scalar op on formulas, or a `dim`, `constant`, `scalar`, `load`, `extract` or reduction."""

    __slots__ = ("args", "detail", "dims", "key", "op", "type")

    def __init__(self, op: str, type: str, args: Iterable[Expr] = (), detail: Hashable = None) -> None:
        self.op, self.type, self.args = op, type, tuple(args)
        self.detail: Any = detail
        # Python's own hashes vary between runs, and the generated code must not.
        self.key: int = zlib.crc32(repr((op, type, [arg.key for arg in self.args], detail)).encode())
        dims = frozenset([self]) if op == "dim" else frozenset().union(*(arg.dims for arg in self.args))
        self.dims: frozenset[Expr] = dims - set(self.reduced) if op in REDUCTIONS - {WEIGHTS} else dims

    def __hash__(self) -> int:
        return self.key

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr)
            and self.key == other.key
            and (self.op, self.type, self.args, self.detail)
            == (other.op, other.type, other.args, other.detail)
        )

    def __repr__(self) -> str:
        return (
            f"{self.op}({', '.join(map(repr, self.args)) if self.op != 'dim' and self.args else self.detail})"
        )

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
        seen, pending = set(), [self]
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                if node.op != "dim" and not stop(node):
                    pending.extend(reversed(node.args))

    def rewrite(self, replace: Callable[[Expr], Expr | None]) -> Expr:
        """Replaces the outermost subformulas for which `replace` gives a result, and simplifies."""
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node not in done:
                result = replace(node)
                if result is None:
                    args = node.args if node.op == "dim" else tuple(map(visit, node.args))
                    result = (
                        node if args == node.args else _folded(Expr(node.op, node.type, args, node.detail))
                    )
                done[node] = result
            return done[node]

        return visit(self)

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
        return apply(f"arith.{name}{'i' if self.type.startswith('i') else 'f'}", self.type, self, peer)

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
    return Expr("constant", type, (), int(number) if type.startswith("i") else float(number))


def apply(op: str, type: str, *args: Expr, **attributes: str) -> Expr:
    return _folded(Expr(op, type, args, tuple(sorted(attributes.items()))))


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    return apply("arith.select", chosen.type, condition, chosen, otherwise)


def negate(condition: Expr) -> Expr:
    return apply("arith.xori", "i1", condition, constant(1, "i1"))


def at_least_zero(integer: Expr) -> Expr:
    return apply("arith.cmpi", "i1", integer, constant(0, integer.type), predicate="5 : i64")


def predicate(comparison: Expr) -> int:
    """The number that MLIR gives the relation of an `arith.cmpi` or `arith.cmpf`."""
    return int(dict(comparison.detail)["predicate"].partition(" ")[0])


_INTEGER_OPS = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
_NEUTRAL = {"arith.addi": 0, "arith.subi": 0, "arith.muli": 1, "arith.mulf": 1.0, "arith.addf": 0.0}


def _folded(node: Expr) -> Expr:
    op, args = node.op, node.args
    numbers = [arg.number for arg in args]
    if op in _INTEGER_OPS and node.type == "index" and None not in numbers:
        return constant(_INTEGER_OPS[op](*numbers))
    if op == "arith.muli" and 0 in numbers:
        return constant(0, node.type)
    if op in _NEUTRAL and numbers[1] == _NEUTRAL[op]:
        return args[0]
    if op in _NEUTRAL and op != "arith.subi" and numbers[0] == _NEUTRAL[op]:
        return args[1]
    if op == "arith.select" and numbers[0] is not None:
        return args[1] if numbers[0] else args[2]
    if (
        op == "arith.select"
        and node.type == "i1"
        and None not in numbers[1:]
        and bool(numbers[1]) != bool(numbers[2])
    ):
        return args[0] if numbers[1] else negate(args[0])
    if node.type == "i1" and op in ("arith.andi", "arith.ori", "arith.xori"):
        return _folded_logic(node)
    if (
        op == "arith.trunci"
        and args[0].op in ("arith.extui", "arith.extsi")
        and args[0].args[0].type == node.type
    ):
        return args[0].args[0]
    if op in FLOAT_CASTS and numbers[0] is not None:
        exact = (
            op == "arith.extf"
            or numbers[0] == 0
            or (math.isinf(numbers[0]) and not node.type.startswith("f8"))
        )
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

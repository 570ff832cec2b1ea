"""Index arithmetic in a normal form, to read strides, alignment and bounds off it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import INTEGER_CASTS, Expr, apply, constant

__all__ = ["Polynomial", "delinearize", "divide", "divisor_of", "largest_of", "linearize"]

_Monomial = tuple[Expr, ...]


class Polynomial:
    """A sum of products of integer formulas that are not themselves sums or products."""

    def __init__(self, terms: Iterable[tuple[Iterable[Expr], int]] = ()) -> None:
        total: Counter[_Monomial] = Counter()
        for atoms, coefficient in terms:
            total[tuple(sorted(atoms, key=hash))] += coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}

    @classmethod
    def of(cls, expr: Expr | int) -> Polynomial:
        if isinstance(expr, int):
            return cls([((), expr)])
        if expr.op == "constant":
            return cls.of(expr.number)
        # Indices fit in 32 bits wherever a program keeps them in 32 bits.
        if expr.op in INTEGER_CASTS and min(bits_of(expr.type), bits_of(expr.args[0].type)) >= 32:
            source = cls.of(expr.args[0])
            # An unsigned 32-bit offset can pass 2**31, which a signed cast of it would get wrong.
            if not expr.op.endswith("ui") or bits_of(expr.args[0].type) > 32 or source.is_nonnegative():
                return source
        if expr.op in ("arith.addi", "arith.subi", "arith.muli") and bits_of(expr.type) >= 32:
            left, right = map(cls.of, expr.args)
            return (
                left * right
                if expr.op == "arith.muli"
                else left + right
                if expr.op == "arith.addi"
                else left - right
            )
        return cls([((expr,), 1)])

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial((a + b, x * y) for a, x in self.terms.items() for b, y in other.terms.items())

    def expr(self) -> Expr:
        """The polynomial as a formula of type index."""
        total = constant(0)
        for monomial in sorted(self.terms, key=lambda atoms: [-atom.key for atom in atoms] or [1]):
            term = constant(self.terms[monomial])
            for atom in monomial:
                term = (atom if atom.type == "index" else apply("arith.index_cast", "index", atom)) * term
            total = total + term
        return total

    def split(self, dims: Sequence[Expr]) -> tuple[list[Expr], Expr] | None:
        """The coefficient of each of `dims` and the rest, or None if it is not linear in them."""
        parts: dict[Expr | None, list[tuple[_Monomial, int]]] = {key: [] for key in (*dims, None)}
        for monomial, coefficient in self.terms.items():
            varying = [atom for atom in monomial if not atom.dims.isdisjoint(dims)]
            if len(varying) > 1 or (varying and varying[0] not in dims):
                return None
            others = tuple(atom for atom in monomial if atom not in varying)
            parts[varying[0] if varying else None].append((others, coefficient))
        return [Polynomial(parts[each]).expr() for each in dims], Polynomial(parts[None]).expr()

    def replaced(self, values: Mapping[Expr, Polynomial]) -> Polynomial:
        total = Polynomial()
        for monomial, coefficient in self.terms.items():
            term = Polynomial.of(coefficient)
            for atom in monomial:
                term = term * values.get(atom, Polynomial.of(atom))
            total = total + term
        return total

    def is_nonnegative(self) -> bool:
        """Whether that is evident: sizes and indices are, and so are their sums and products."""
        return all(
            coefficient > 0
            and all(atom.type == "index" and atom.op in ("dim", "scalar") for atom in monomial)
            for monomial, coefficient in self.terms.items()
        )


def divisor_of(expr: Expr) -> int:
    """A number that always divides `expr`; 0 if `expr` is 0."""

    def of_atom(atom: Expr) -> int:
        return int(atom.detail.divisor) if atom.op == "scalar" else 1

    terms = Polynomial.of(expr).terms.items()
    return math.gcd(*(coefficient * math.prod(map(of_atom, monomial)) for monomial, coefficient in terms))


def largest_of(size: Expr) -> int | None:
    """An upper bound of a size, if the program states one."""
    total = 0
    for monomial, coefficient in Polynomial.of(size).terms.items():
        bounds = [atom.detail.largest if atom.op == "scalar" else None for atom in monomial]
        if None in bounds or (monomial and coefficient < 0):
            return None
        total += coefficient * math.prod(bound or 0 for bound in bounds)
    return total


def divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr] | None:
    """The quotient and remainder without a division, where the ranges of the dims make them evident."""
    top, bottom = Polynomial.of(dividend), Polynomial.of(divisor)
    if len(bottom.terms) != 1 or not (top.is_nonnegative() and bottom.is_nonnegative()):
        return None
    ((factors, scale),) = bottom.terms.items()
    whole, left = [], []
    for monomial, coefficient in top.terms.items():
        if coefficient % scale == 0 and not Counter(factors) - Counter(monomial):
            whole.append((tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // scale))
        else:
            left.append((monomial, coefficient))
    remainder, one = Polynomial(left), Polynomial.of(1)
    highest = remainder.replaced({each: Polynomial.of(each.size) - one for each in dividend.dims})
    if left and not (bottom - one - highest).is_nonnegative():
        return None
    return Polynomial(whole).expr(), remainder.expr()


def linearize(indices: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    flat = constant(0)
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + index
    return flat


def delinearize(flat: Expr, sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    indices = []
    for size in reversed(sizes[1:]):
        flat, index = divide(flat, size) or (
            apply(f"arith.{name}", "index", flat, size) for name in ("divui", "remui")
        )
        indices.append(index)
    return (flat, *reversed(indices)) if sizes else ()

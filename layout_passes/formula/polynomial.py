"""Index arithmetic in a normal form, to read strides, alignment and bounds off it.

`(4 * b + m) * 64 + k` is `256 * b + 64 * m + k`: the strides along `m` and `k` are 64 and 1, and with `k`
below 64, dividing by 64 gives `4 * b + m` and leaves `k`.

A formula and its polynomial agree modulo 2**64, which is all that an address needs. To compare or divide
takes the true value, and so a range too. Arithmetic in fewer bits is opened up only if it cannot wrap.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import INTEGER_CASTS, INTEGER_OPS, Expr, apply, constant, wrapped
from layout_passes.formula.ranges import keeps_value, range_of, range_of_type

# Whether each gives the quotient or the remainder.
DIVISIONS = {"arith.divsi": 0, "arith.divui": 0, "arith.floordivsi": 0, "arith.remsi": 1, "arith.remui": 1}
_Monomial = tuple[Expr, ...]
# Multiplying out can double the size at every step. A formula that would pass these stays closed, as an atom.
_MOST_TERMS, _HIGHEST_DEGREE = 64, 12


class Polynomial:
    """A sum of products of integer formulas that are not themselves sums or products."""

    def __init__(self, terms: Iterable[tuple[Iterable[Expr], int]] = ()) -> None:
        total: Counter[_Monomial] = Counter()
        for atoms, coefficient in terms:
            total[tuple(sorted(atoms, key=hash))] += coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}

    @classmethod
    def of(cls, expr: Expr | int) -> Polynomial:
        return cls([((), expr)]) if isinstance(expr, int) else expr.analysed(_polynomial, _opened)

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

    def multiples_and_rest(self, divisor: int) -> tuple[Polynomial, Polynomial]:
        """The terms that divide evenly, divided, and the others."""
        terms = self.terms.items()
        whole = Polynomial((atoms, factor // divisor) for atoms, factor in terms if factor % divisor == 0)
        return whole, Polynomial((atoms, factor) for atoms, factor in terms if factor % divisor)

    def is_nonnegative(self, sizes: Container[Expr] = ()) -> bool:
        """Whether that is evident from each term. Atoms among `sizes` are known not to be negative."""
        return all(
            coefficient > 0 and all(atom in sizes or range_of(atom).low >= 0 for atom in monomial)
            for monomial, coefficient in self.terms.items()
        )


def _opened(node: Expr) -> Sequence[Expr]:
    """The operands of a node whose polynomial follows from theirs, and none for an atom."""
    if node.op not in INTEGER_OPS and node.op not in INTEGER_CASTS:
        return ()
    is_wide = bits_of(node.type) == bits_of(node.args[0].type) == 64
    return node.args if is_wide or keeps_value(node) else ()


def _polynomial(node: Expr, operands: list[Polynomial]) -> Polynomial:
    if node.op == "constant":
        return Polynomial.of(range_of(node).low)
    if len(operands) == 1:
        return operands[0]
    if operands and _is_small(node.op, *operands):
        terms = INTEGER_OPS[node.op](*operands).terms
        return Polynomial(
            (monomial, wrapped(coefficient, "index")) for monomial, coefficient in terms.items()
        )
    return Polynomial([((node,), 1)])


def _is_small(op: str, left: Polynomial, right: Polynomial) -> bool:
    if op != "arith.muli":
        return len(left.terms) + len(right.terms) <= _MOST_TERMS
    degree = sum(max(map(len, each.terms), default=0) for each in (left, right))
    return len(left.terms) * len(right.terms) <= _MOST_TERMS and degree <= _HIGHEST_DEGREE


def normalized(integer: Expr) -> Expr:
    """Its signed value as an index, in normal form."""
    return Polynomial.of(integer).expr()


def strides_of(offset: Expr, dims: Sequence[Expr]) -> list[Expr] | None:
    """How far an address moves along each of `dims`. None for a gather, or if that is read from memory."""
    linear = Polynomial.of(offset).split(dims)
    if linear is None or any(node.op == "load" for stride in linear[0] for node in stride.nodes()):
        return None
    # The host checks strides before a launch, so they must be the same for every tile.
    return None if any(stride.dims for stride in linear[0]) else linear[0]


def divisor_of(expr: Expr) -> int:
    """A number that always divides `expr`; 0 if `expr` is 0."""

    def of_atom(atom: Expr) -> int:
        return int(atom.detail.divisor) if atom.op == "scalar" else 1

    terms = Polynomial.of(expr).terms.items()
    return math.gcd(*(coefficient * math.prod(map(of_atom, monomial)) for monomial, coefficient in terms))


def largest_of(size: Expr) -> int | None:
    """An upper bound of a size, if the program states one."""
    largest = range_of(normalized(size)).high
    return largest if largest < range_of_type("index").high else None


def divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr] | None:
    """The quotient, rounded down, and the remainder, where the ranges of the dims make them evident.

    The caller must know that the divisor is positive, and that neither formula wraps. With `s` below 7,
    `7 * m + s` over 7 is `m`, and leaves `s`.
    """
    top, bottom = Polynomial.of(dividend), Polynomial.of(divisor)
    if len(bottom.terms) != 1:
        return None
    ((factors, scale),) = bottom.terms.items()
    whole, left = [], []
    for monomial, coefficient in top.terms.items():
        if coefficient % scale == 0 and not Counter(factors) - Counter(monomial):
            whole.append((tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // scale))
        else:
            left.append((monomial, coefficient))
    remainder = Polynomial(left)
    if left and not _lies_below(remainder, bottom, dividend.dims):
        return None
    return Polynomial(whole).expr(), remainder.expr()


def divide_as_written(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr] | None:
    """`divide` for one of the program's own divisions, whose operands may be negative or may have wrapped."""
    sizes = [each.size for each in dividend.dims]
    # IREE merges loops and divides to get them back. A position among all their steps cannot wrap.
    steps = Polynomial.of(math.prod(sizes, start=constant(1)))
    is_natural = range_of(normalized(dividend)).low >= 0 or _lies_below(
        Polynomial.of(dividend), steps, dividend.dims
    )
    is_positive = Polynomial.of(divisor).is_nonnegative(set(map(normalized, sizes)))
    return divide(dividend, divisor) if is_natural and is_positive else None


def _lies_below(value: Polynomial, end: Polynomial, dims: Collection[Expr]) -> bool:
    """Whether it is evident that `0 <= value < end` at every point of `dims`."""
    # A term may be negative, as where a rotation reads the other half at `32 - 32 * half + i`.
    if any(coefficient < 0 for coefficient in value.terms.values()):
        span = range_of(value.expr())
        if span.low >= 0 and span.high < range_of(end.expr()).low:
            return True
    one, sizes = Polynomial.of(1), {normalized(each.size) for each in dims}
    highest = value.replaced({each: Polynomial.of(each.size) - one for each in dims})
    return value.is_nonnegative(sizes) and (end - one - highest).is_nonnegative(sizes)


def linearize(indices: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    flat = constant(0)
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + index
    return flat


def divide_at_run_time(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    return apply("arith.divui", "index", dividend, divisor), apply("arith.remui", "index", dividend, divisor)


def delinearize(
    flat: Expr,
    sizes: Sequence[Expr],
    otherwise: Callable[[Expr, Expr], tuple[Expr, Expr]] = divide_at_run_time,
) -> tuple[Expr, ...]:
    """`otherwise` divides where the quotient is not evident."""
    indices = []
    for size in reversed(sizes[1:]):
        flat, index = divide(flat, size) or otherwise(flat, size)
        indices.append(index)
    return (flat, *reversed(indices)) if sizes else ()

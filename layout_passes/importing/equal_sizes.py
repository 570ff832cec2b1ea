"""Spells dynamic sizes alike where a program's own ops need them to be equal.

Importers write one batch size as `q.size(0)`, as `max(q.size(0), k.size(0))` to broadcast it, and as
`b * m * n / (m * n)` for a -1 in a view. A reshape can be undone only if all three read the same.
"""

from __future__ import annotations

from layout_passes.dialect.hardware import bits_of
from layout_passes.formula.expr import Expr, apply, constant
from layout_passes.formula.polynomial import Polynomial, divide, normalized

_MAXIMA = ("arith.maxui", "arith.maxsi")
_DIVISIONS = ("arith.divui", "arith.divsi", "arith.floordivsi")


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    parts = None if dividend.dims or divisor.dims else divide(dividend, divisor)
    return parts[0] if parts and parts[1].number == 0 else None


class EqualSizes:
    def __init__(self) -> None:
        self._values: dict[Expr, Expr] = {}

    def learn(self, first: Expr, second: Expr) -> None:
        """From `2 * a == 2 * b`, that `b` is `a`. The longer of two formulas gives way."""
        longer, shorter = sorted(map(self.spelt, (second, first)), key=lambda size: -len(list(size.nodes())))
        for unknown, known in (longer, shorter), (shorter, longer):
            terms = list(Polynomial.of(unknown).terms.items())
            if len(terms) != 1 or len(terms[0][0]) != 1:
                continue
            (((atom,), factor),) = terms
            if (value := exact_quotient(known, constant(factor))) and atom not in value.nodes():
                self._values[atom] = _as_type_of(atom, value)
                return

    def spelt(self, size: Expr) -> Expr:
        """The size in normal form. Its arithmetic is taken not to wrap, as that of a real size does not."""
        return normalized(self._simplified(size))

    def _simplified(self, size: Expr) -> Expr:
        def simpler(node: Expr) -> Expr:
            args = node.args
            if node in self._values:
                return self._simplified(self._values[node])
            if node.op in _MAXIMA and normalized(args[0]) == normalized(args[1]):
                return args[0]
            if node.op in _DIVISIONS and bits_of(node.type) == 64 and (exact := exact_quotient(*args)):
                return _as_type_of(node, exact)
            return node

        return size.transform(simpler)


def _as_type_of(integer: Expr, index: Expr) -> Expr:
    return index if integer.type == "index" else apply("arith.index_cast", integer.type, index)

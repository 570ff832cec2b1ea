"""Where the rows and the keys of a kernel lie in the arrays.

In a dense call each loop of a kernel is a dimension of the arrays. A packed call's kernels run over *slots*
instead, each of which is a chunk of one sequence. With two query heads to a key head, a chunk of three tokens
has six rows, and row `r` is head `r % 2` of token `first + r / 2`. So the heads share each tile of keys,
however few tokens there are.
"""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from layout_passes.ir.builder import Int
from layout_passes.pipelines.attention.named_loops import Indexed, Loops, MainBuilder
from layout_passes.pipelines.attention.sequences import Chunk
from layout_passes.pipelines.attention.variant import (
    CHUNK,
    GROUP,
    HEAD,
    KEY,
    KEY_SLOT,
    PAGE,
    PART,
    ROW,
    SEQUENCE,
    SLOT,
)

__all__ = ["Frame", "OfKeys", "OfQueries"]


class Frame:
    """That of a dense call. Methods that give integers are for the body of an op."""

    spread = 1  # The rows that one token has.

    def __init__(self, b: MainBuilder) -> None:
        self.b, self.variant = b, b.variant
        self.parts: Loops = (PART,) * b.variant.splits
        self.batch: Loops = b.variant.batch
        self.rows: Loops = (GROUP, ROW)
        self.keys: Loops = (KEY,)

    @property
    def of_queries(self) -> Loops:
        return (*self.batch, *self.parts, HEAD, *self.rows)

    @property
    def of_keys(self) -> Loops:
        return (*self.batch, HEAD, *self.keys)

    @property
    def of_scores(self) -> Loops:
        return (*self.of_queries, *self.keys)

    def loops_for(self, dimensions: Loops) -> Loops:
        """The loops that an array with these dimensions varies along."""
        return dimensions

    def index(self, dimension: str) -> Int:
        """Along a dimension of the arrays."""
        return self.b.index(dimension)

    def read(self, name: str, more: Loops = ()) -> Indexed:
        """An input, repeated along `more` loops."""
        b, loops = self.b, (*more, *self.loops_for(self.variant.loops_of(name)))
        return b.map(loops, b.type_of(name), [], lambda: b.element(name, self.index))

    def decoded(self, name: str) -> Indexed:
        """The keys or the values, in the query's type."""
        return self.b.decoded(name, self.read(name))

    def view(self, tensor: Indexed) -> Indexed:
        """A tensor of the program's own, which has dimensions of the arrays."""
        return tensor

    def result(self, value: Indexed, number: int) -> Indexed:
        """As that one of the variant's `results`."""
        return self.b.strided(value, number) if self.variant.strided_results else value

    def row(self) -> Int:
        return self.b.index(ROW)

    def key(self) -> Int:
        return self.b.index(KEY)

    def key_count(self) -> Int:
        return self.b.size(KEY)

    def token_count(self) -> Int:
        return self.b.size(ROW)

    def diagonal(self) -> Int:
        """The key that the first row stands at. Windows and distances are counted from there."""
        b = self.b
        return b.size(KEY) - b.size(ROW) if self.variant.lower_right else b.integer(0)

    def is_present(self) -> list[ir.Value]:
        """What holds for the scores of queries and keys that exist."""
        return []

    def is_own(self) -> list[ir.Value]:
        """What holds for the results that exist."""
        return []


class _Packed(Frame):
    def __init__(self, b: MainBuilder, chunk: Callable[[], Chunk]) -> None:
        super().__init__(b)
        self.chunk = chunk

    def loops_for(self, dimensions: Loops) -> Loops:
        varying = {GROUP: self.rows[:1], ROW: self.rows[-1:], KEY: self.keys, SEQUENCE: (), PAGE: ()}
        loops = (loop for each in dimensions for loop in varying.get(each, (each,)))
        return tuple(dict.fromkeys((*self.batch, *loops)))

    def view(self, tensor: Indexed) -> Indexed:
        b, element = self.b, str(tensor.value.type.element_type)
        return b.map(self.loops_for(tensor.loops), element, [], lambda: b.extract(tensor, self.index))

    def result(self, value: Indexed, number: int) -> Indexed:
        whole = self.b.empty(self.variant.results[number], str(value.value.type.element_type))
        return self.b.scatter(value, whole, self.index, self.is_own)

    def key_count(self) -> Int:
        return self.chunk().other_count

    def token_count(self) -> Int:
        return self.chunk().count

    def is_own(self) -> list[ir.Value]:
        return [self.b.index(CHUNK).compare("lt", self.chunk().count * self.spread)]


class OfQueries(_Packed):
    """A slot is a chunk of queries, and runs over all its sequence's keys."""

    def __init__(self, b: MainBuilder, chunk: Callable[[], Chunk]) -> None:
        super().__init__(b, chunk)
        self.batch, self.rows = (SLOT,), (GROUP, CHUNK) if b.variant.job == "backward" else (CHUNK,)
        self.spread = b.variant.rows_of_token

    def index(self, dimension: str) -> Int:
        b, page = self.b, self.variant.page
        if dimension == ROW:
            return self.chunk().first + self.row() // self.spread
        if dimension == GROUP and GROUP not in self.rows:
            return self.row() % self.spread
        if dimension == KEY:
            return self.key() % page if page else self.chunk().other_first + self.key()
        if dimension == PAGE:
            entry = {SEQUENCE: self.chunk().sequence, PAGE: self.key() // page}
            return b.integer(b.element("block_table", entry.__getitem__))
        return self.chunk().sequence if dimension == SEQUENCE else b.index(dimension)

    def row(self) -> Int:
        return self.b.index(CHUNK)

    def diagonal(self) -> Int:
        return self.chunk().diagonal

    def is_present(self) -> list[ir.Value]:
        return [self.key().compare("lt", self.key_count())]


class OfKeys(_Packed):
    """A slot is a chunk of keys, and runs over all its sequence's queries. It is for dK and dV."""

    def __init__(self, b: MainBuilder, chunk: Callable[[], Chunk]) -> None:
        super().__init__(b, chunk)
        self.batch, self.keys = (KEY_SLOT,), (CHUNK,)

    def index(self, dimension: str) -> Int:
        if dimension == ROW:
            return self.chunk().other_first + self.row()
        if dimension == KEY:
            return self.chunk().first + self.key()
        return self.chunk().sequence if dimension == SEQUENCE else self.b.index(dimension)

    def key(self) -> Int:
        return self.b.index(CHUNK)

    def diagonal(self) -> Int:
        return 0 - self.chunk().diagonal

    def is_present(self) -> list[ir.Value]:
        return [self.row().compare("lt", self.chunk().other_count)]

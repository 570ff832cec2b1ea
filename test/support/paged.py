"""Attention whose keys and values are looked up in a page table, and end at a length for each sequence.

Axes: b batch, h key head, m query, n value size, k head size, p page of a sequence, t token in its page.
"""

from dataclasses import dataclass

import numpy as np

from support.arrays import arranged, random_array
from support.attention import attention_op
from support.mlir import Loops, Value, affine_map, commas, main_function, tensor_of
from support.problem import Problem
from support.reference import attend


@dataclass(frozen=True)
class PagedAttention(Problem):
    """Past a length the cache holds NaN, and the table numbers that are no page's."""

    queries: int = 4
    lengths: tuple = (70, 0, 33)
    page: int = 16
    heads: int = 2
    head_size: int = 64
    element: str = "f16"
    order: str = "thk"
    """Of a page's axes."""
    by_gather: bool = False
    """With `iree_linalg_ext.gather`, and not `tensor.extract`."""
    dynamic: str = ""

    @property
    def result_element(self):
        return self.element

    @property
    def rounded_to(self):
        return (self.element,)

    @property
    def _pages(self):
        return -(-max(self.lengths) // self.page) + 1

    @property
    def loops(self):
        sizes = {"b": len(self.lengths), "h": self.heads, "m": self.queries, "n": self.head_size}
        return Loops(sizes | {"k": self.head_size, "p": self._pages, "t": self.page}, self.dynamic)

    def _pool_shape(self):
        return (len(self.lengths) * self._pages, *(self.loops.sizes[axis] for axis in self.order))

    def mlir(self):
        loops, element = self.loops, self.element
        pool = tensor_of(self._pool_shape(), element)
        query, table = loops.value("%q", "bhmk", element), loops.value("%table", "bp", "i32")
        length, mask = loops.value("%lengths", "b", "i32"), loops.value("%mask", "bpt", "i1")
        key = loops.value("%k", f"bp{self.order}", element)
        value = loops.value("%v", f"bp{self.order.replace('k', 'n')}", element)
        result = loops.value("%result", "bhmn", element)
        lines = [loops.dynamic_sizes([query, table]), f"%scale = arith.constant 0.125 : {element}"]
        for operand, name in ((key, "%keys"), (value, "%values")):
            lines.append(self._looked_up(operand, name, pool, table))
        kept = f"""%page = arith.constant {self.page} : index
            %first = arith.muli %p, %page : index
            %place = arith.addi %first, %t : index
            %end = arith.index_cast %in0 : i32 to index
            %x = arith.cmpi slt, %place, %end : index"""
        lines += [self._computed(mask, length, "i1", kept), f"%empty = {loops.empty(result)}"]
        operands = [query, key, value, Value("%scale", "", element), mask]
        lines.append(attention_op(["%result"], loops.letters, operands, [result._replace(name="%empty")]))
        arguments = {"%q": query.type, "%keys": pool, "%values": pool, "%table": table.type}
        return main_function(arguments | {"%lengths": length.type}, {"%result": result.type}, *lines)

    def _computed(self, result, integers, element, body):
        """`body` makes `%x` of `%in0` and of each axis's position."""
        maps = commas(affine_map(result.axes, each.axes) for each in (integers, result))
        positions = "\n".join(f"%{axis} = linalg.index {n} : index" for n, axis in enumerate(result.axes))
        return f"""{result.name}_room = {self.loops.empty(result)}
          {result.name} = linalg.generic {{indexing_maps = [{maps}],
              iterator_types = [{commas(['"parallel"'] * len(result.axes))}]}}
              ins({integers.name} : {integers.type}) outs({result.name}_room : {result.type}) {{
          ^bb0(%in0: i32, %unused: {element}):
            {positions}
            {body}
            linalg.yield %x : {element}
          }} -> {result.type}"""

    def _looked_up(self, operand, name, pool, table):
        if self.by_gather:
            return f"""{operand.name}_room = {self.loops.empty(operand)}
              {operand.name} = iree_linalg_ext.gather dimension_map = [0]
                ins({name}, %table : {pool}, {table.type})
                outs({operand.name}_room : {operand.type}) -> {operand.type}"""
        place = ", ".join(f"%{axis}" for axis in operand.axes[2:])
        body = f"""%number = arith.index_cast %in0 : i32 to index
            %x = tensor.extract {name}[%number, {place}] : {pool}"""
        return self._computed(operand, table, self.element, body)

    def inputs(self, seed=0):
        generator, count = np.random.default_rng(seed), len(self.lengths)
        query = random_array(generator, (count, self.heads, self.queries, self.head_size), self.element)
        table = generator.permutation(count * self._pages).reshape(count, -1).astype(np.int32)
        is_unused = np.arange(self._pages * self.page) >= np.array(self.lengths)[:, None]
        is_unused = is_unused.reshape(count, self._pages, self.page)
        pools = [random_array(generator, self._pool_shape(), self.element) for _ in range(2)]
        pages, tokens = table[is_unused.nonzero()[:2]], is_unused.nonzero()[2]
        for pool in pools:
            np.moveaxis(pool, 1 + self.order.index("t"), 1)[pages, tokens] = np.nan
        table[is_unused[..., 0]] = -(1 << 30)
        return [query, *pools, table, np.int32(self.lengths)]

    def reference(self, inputs):
        query, *pools, table, lengths = inputs
        outputs = []
        for rows, pages, length in zip(query, table, lengths, strict=True):
            used = (
                arranged(pool[pages[: -(-length // self.page)]], f"p{self.order}", "hptk") for pool in pools
            )
            key, value = (each.reshape(self.heads, -1, self.head_size)[:, :length] for each in used)
            outputs.append(attend(rows, key, value, scale=0.125).output)
        return np.stack(outputs)

"""Reads back the chain of ops by which `keep_flex_captures` takes captured tensors through an importer.

Each link takes the queries and one capture, and gives the queries again.
"""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.base import walk
from layout_passes.importing.torch_ops import operator_name
from layout_passes.ir.rewriting import replace_op
from layout_passes.ir.walking import defining_op, users

_LINKS = ("torch.layout_passes.flex_capture", "torch.layout_passes.flex_capture_size")


def _is_link(op: ir.Operation) -> bool:
    return operator_name(op) in _LINKS and len(op.operands) == 2 and len(op.results) == 1


def captures_of(attention: ir.Operation) -> tuple[ir.Value, list[ir.Value]]:
    """Its queries, and what its score_mod and then its mask_mod capture."""
    query, captures = attention.operands[0], list[ir.Value]()
    while (link := defining_op(query)) is not None and _is_link(link):
        query = link.operands[0]
        captures.insert(0, link.operands[1])
    return query, captures


def drop_captures(function: ir.Operation) -> None:
    for link in filter(_is_link, walk(function)):
        for user in users(link.result):
            if user.name == "torch.bind_symbolic_shape":
                user.erase()
        replace_op(link, [link.operands[0]])

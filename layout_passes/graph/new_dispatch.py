"""Puts a dispatch together from the bodies of others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import flow
from iree.compiler.passmanager import PassManager

from layout_passes.dialect.merged import FLOW_RESHAPE, mark_merged
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Expr
from layout_passes.formula.polynomial import normalized
from layout_passes.formula.trace import Tracer
from layout_passes.graph.dispatches import stored_results
from layout_passes.ir.builder import Builder
from layout_passes.ir.names import DISPATCH_LOAD, DISPATCH_STORE, ORDINAL, TIE_SHAPE, WORKGROUPS
from layout_passes.ir.rewriting import clone_ops, erase_unused
from layout_passes.ir.tensors import same_slice
from layout_passes.ir.walking import body_of, children, defined_by, segments, shape, users

__all__ = ["NewDispatch", "dims_of", "give_workloads", "source_of_reshapes"]


def source_of_reshapes(tensor: ir.Value) -> ir.Value:
    while op := defined_by(tensor, FLOW_RESHAPE):
        tensor = op.operands[0]
    return tensor


def dims_of(tensors: Iterable[ir.Value], dims: Iterable[ir.Value]) -> dict[ir.Value, list[ir.Value]]:
    """Deals a dispatch's list of dynamic sizes out to its operands, or to its results."""
    remaining = iter(dims)
    return {each: [next(remaining) for size in shape(each) if size is None] for each in tensors}


def give_workloads(function: ir.Operation) -> None:
    """For the new dispatches of a function, as IREE's own flow does."""
    PassManager.parse("any(iree-dispatch-creation-materialize-default-workgroup-count-region)").run(function)


class NewDispatch:
    """It will stand before `like`, and run on that dispatch's device."""

    def __init__(self, like: ir.Operation) -> None:
        self._like, self._tracer = like, Tracer()
        self._draft = ir.Operation.create("layout_passes.draft", regions=1, ip=False)
        self._block = ir.Block.create_at_start(self._draft.regions[0])
        self.builder = Builder(ir.InsertionPoint(self._block))
        self._arguments: dict[ir.Value, ir.Value] = {}  # By the host's values.
        self._dims: dict[ir.Value, list[ir.Value]] = {}

    def _argument(self, value: ir.Value, type: ir.Type) -> ir.Value:
        if value not in self._arguments:
            self._arguments[value] = self._block.add_argument(type, self._like.location)
        return self._arguments[value]

    def scalar(self, value: ir.Value) -> ir.Value:
        """A size is computed again inside, so that the kernel shows how it relates to the others."""

        def given(node: Expr) -> ir.Value | None:
            return self._argument(node.detail.value, node.detail.value.type) if node.op == "scalar" else None

        if str(value.type) != "index":
            return self._argument(value, value.type)
        return emit(self.builder, normalized(self._tracer.scalar(value)), given)

    def _binding(self, tensor: ir.Value, dims: list[ir.Value]) -> ir.Value:
        self._dims[tensor] = dims
        return self._argument(tensor, self._binding_type("readonly", tensor.type))

    def _binding_type(self, access: str, tensor: ir.Type) -> ir.Type:
        return self.builder.type(f"!iree_tensor_ext.dispatch.tensor<{access}:{tensor}>")

    def _whole(
        self, name: str, tensor: ir.Type, operands: list[ir.Value], dims: list[ir.Value]
    ) -> ir.Operation:
        """A load or a store of all of a binding."""
        sizes, rank = list(map(self.scalar, dims)), tensor.rank
        static = {"offsets": [0] * rank, "sizes": tensor.shape, "strides": [1] * rank}
        attributes = {f"static_{key}": ir.DenseI64ArrayAttr.get(value) for key, value in static.items()}
        groups = [*([each] for each in operands), sizes, [], sizes, []]
        return self.builder.grouped(name, [tensor] * (name == DISPATCH_LOAD), groups, attributes)

    def load(self, tensor: ir.Value, dims: list[ir.Value]) -> ir.Value:
        return self._whole(DISPATCH_LOAD, tensor.type, [self._binding(tensor, dims)], dims).result

    def _reshaped(self, tensor: ir.Value, computed: Mapping[ir.Value, ir.Value]) -> ir.Value:
        if tensor in computed:
            return computed[tensor]
        reshape = tensor.owner.operation
        source, *sizes = reshape.operands
        inside = {source: self._reshaped(source, computed)} | {each: self.scalar(each) for each in sizes}
        return clone_ops([reshape], self.builder.point, inside)[tensor]

    def inline(
        self, dispatch: ir.Operation, computed: Mapping[ir.Value, ir.Value]
    ) -> dict[ir.Value, ir.Value]:
        """Copies the body of a dispatch that has `stored_results`. It does not load what is `computed` here.

        Returns the copy of each of its values, and of its results. Raises Unsupported.
        """
        _, operands, operand_dims, _ = segments(dispatch)
        remaining, values, inner = iter(operand_dims), dict[ir.Value, ir.Value](), dict[ir.Value, ir.Value]()
        for argument, operand in zip(body_of(dispatch).arguments, operands, strict=False):
            dims = [next(remaining) for size in shape(operand) if size is None]
            if not isinstance(operand.type, ir.RankedTensorType):
                values[argument] = self.scalar(operand)
            elif source_of_reshapes(operand) in computed:
                inner[argument] = self._reshaped(operand, computed)
            else:
                values[argument] = self._binding(operand, dims)
        for op in children(body_of(dispatch))[:-1]:
            source = op.operands[0] if len(op.operands) else None
            if op.name in (ORDINAL, TIE_SHAPE):
                for known in (each for each in (values, inner) if source in each):
                    known[op.result] = known[source]
            elif op.name == DISPATCH_LOAD and source in inner:
                cut = same_slice(self.builder, op, inner[source], op.result.type).owner.operation
                for position, operand in enumerate(cut.operands):
                    cut.operands[position] = values.get(operand, operand)
                values[op.result] = cut.result
            elif op.name != DISPATCH_STORE:
                values = clone_ops([op], self.builder.point, values)
        stored = stored_results(dispatch) or []
        return values | {
            result: values[value] for result, value in zip(dispatch.results, stored, strict=True)
        }

    def finish(
        self, results: Sequence[tuple[ir.Value, list[ir.Value]]], is_merged: bool = True
    ) -> ir.Operation:
        """Each result is a value of the body, with the host's values of its dynamic sizes.

        One that `is_merged` must become a kernel of ours.
        """
        for _, dims in results:
            for each in dims:
                self.scalar(each)  # The bindings of the results must be the last arguments.
        for value, dims in results:
            binding = self._block.add_argument(
                self._binding_type("writeonly", value.type), self._like.location
            )
            self._whole(DISPATCH_STORE, value.type, [value, binding], dims)
        self.builder.make(flow.ReturnOp, [])
        erase_unused([op for op in children(self._block) if len(op.results)])
        for value, argument in reversed(list(self._arguments.items())):
            if not users(argument):
                self._block.erase_argument(argument.arg_number)
                del self._arguments[value]
        if is_merged:
            mark_merged(children(self._block))
        operands = list(self._arguments)
        operand_dims = [size for each in operands for size in self._dims.get(each, ())]
        groups = [[], operands, operand_dims, [size for _, dims in results for size in dims]]
        attributes = {
            "tied_operands": self.builder.attribute(f"[{', '.join(['-1 : index'] * len(results))}]")
        }
        if (affinity := self._like.attributes.get("stream.affinity")) is not None:
            attributes["stream.affinity"] = affinity
        types = [value.type for value, _ in results]
        dispatch = Builder.before(self._like).grouped(WORKGROUPS, types, groups, attributes, regions=2)
        self._block.append_to(dispatch.regions[0])
        return dispatch

"""Fills the plan cache for a model ahead of time, by running it with an attention that only compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layout_passes.pipelines.attention.backend.arguments import SIGNATURES
from layout_passes.pipelines.attention.backend.operators import operator_of
from layout_passes.pipelines.attention.backend.shapes import empty_results
from layout_passes.pipelines.attention.compiled import Compiled
from layout_passes.pipelines.attention.requests import request_for
from layout_passes.pipelines.runtime.devices import device_name

__all__ = ["compile_attentions"]


def compile_attentions(run: Callable[[], object], device: Any) -> int:
    # torch.compile would skip what it meets under a dispatch mode, and go on skipping it afterwards.
    with torch.compiler.set_stance("force_eager"), _Compiling(device) as mode:
        run()
    return len(mode.programs)


class _Compiling(TorchDispatchMode):  # type: ignore[misc]
    """While it is on, our operators compile their programs and give zeros."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.programs: set[Compiled] = set()
        self._device = device_name(device, None)
        self._signatures = {operator_of(signature): signature for signature in SIGNATURES}

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is torch.ops.aten.scaled_dot_product_attention.default:
            with self:  # In inference mode the switch lies below this mode, and would run its kernels.
                return operator.decompose(*arguments, **keywords or {})
        if (signature := self._signatures.get(operator)) is None:
            return operator(*arguments, **keywords or {})
        recipe, job, inputs = invocation = signature.invocation(arguments)
        request = request_for(recipe._replace(device=self._device or recipe.device))
        self.programs.update(request.for_any_length(job, inputs, recipe.known))
        return signature.padded({name: each.zero_() for name, each in empty_results(invocation).items()})

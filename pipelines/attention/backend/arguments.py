"""The operators' arguments, and how they stand for a call's. Exported programs hold them, so they stay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from layout_passes.pipelines.attention.checks import VAST_MASKS, CausalMask
from layout_passes.pipelines.attention.inputs import DIFFERENTIABLE, FORWARD_RESULTS, HEAD_INPUTS, MATRICES
from layout_passes.pipelines.attention.packed import TABLES
from layout_passes.pipelines.attention.requests import Recipe, check_options
from layout_passes.pipelines.attention.settings import Longest, Settings
from layout_passes.pipelines.attention.variant import ROW_STATISTICS, Job
from layout_passes.pipelines.options import CompileOptions

__all__ = ["SIGNATURES", "Invocation", "Signature", "signature_for"]

_DENSE = (*MATRICES, "attn_mask", *HEAD_INPUTS, "seeds")
_PACKED = (*MATRICES, *HEAD_INPUTS, *TABLES, "seeds")
_SAVED = ("output", "grad_output", *ROW_STATISTICS)
# An int is first, since DTensor tells calls apart only by the arguments from the first int on.
_SCALARS = (
    "int window_left, int window_right, bool is_causal, bool lower_right, float? scale, bool enable_gqa, "
    "float softcap, float key_factor, float value_factor, float dropout_p, bool all_results, str? device, "
    "str? engine, str options"
)
_OF_SEQUENCES = ", SymInt max_q, SymInt max_k, int? num_splits"


class Invocation(NamedTuple):
    """One call of an operator. Its `inputs` are the tensors that are given."""

    recipe: Recipe
    job: Job
    inputs: dict[str, Any]

    def result_names(self) -> list[str]:
        """Those that it gives. A gradient has the name of its input."""
        if self.job == "forward":
            return ["output"]
        mask = self.inputs.get("attn_mask")
        if self.job == "forward+lse":
            has_rest = mask is not None and str(mask.dtype).removeprefix("torch.") in VAST_MASKS
            return list(FORWARD_RESULTS[: 2 + has_rest])
        given = [name for name in DIFFERENTIABLE if name in self.inputs]
        return [name for name in given if name != "attn_mask" or self.job == "backward+mask"]


class Signature(NamedTuple):
    """An operator always returns all its `results`. Those that a call has no use for are empty."""

    name: str
    tensors: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def is_packed(self) -> bool:
        return "cu_seq_q" in self.tensors

    @property
    def is_backward(self) -> bool:
        return "output" in self.tensors

    @property
    def schema(self) -> str:
        tensors = ", ".join(f"Tensor{'?' * (name not in MATRICES)} {name}" for name in self.tensors)
        results = ", ".join("Tensor" for _ in self.results)
        return f"{self.name}({tensors}, {_SCALARS}{_OF_SEQUENCES * self.is_packed}) -> ({results})"

    def arguments(self, invocation: Invocation) -> list[Any]:
        (settings, known, device, engine, options), job, inputs = invocation
        corner = known.corner if isinstance(known, CausalMask) else None
        return [
            *[inputs.get(name) for name in self.tensors],
            *(*settings.window, settings.is_causal or corner == "upper left", corner == "lower right"),
            *(settings.scale, settings.enable_gqa, settings.softcap, settings.k_scale, settings.v_scale),
            *(settings.dropout, "+" in job, device, engine, _text_of(options)),
            *(known if isinstance(known, Longest) else ()),
        ]

    def invocation(self, arguments: Sequence[Any]) -> Invocation:
        inputs = {name: x for name, x in zip(self.tensors, arguments, strict=False) if x is not None}
        left, right, is_causal, lower_right, scale, enable_gqa, *rest = arguments[len(self.tensors) :]
        softcap, key_factor, value_factor, dropout, all_results, device, engine, text, *longest = rest
        settings = Settings(
            is_causal, scale, enable_gqa, (left, right), softcap, key_factor, value_factor, dropout
        )
        known = Longest(*longest) if longest else CausalMask("lower right") if lower_right else None
        jobs: list[Job] = ["backward", "backward+mask"] if self.is_backward else ["forward", "forward+lse"]
        return Invocation(
            Recipe(settings, known, device, engine, _options_of(text)), jobs[all_results], inputs
        )

    def padded(self, results: Mapping[str, Any]) -> tuple[Any, ...]:
        first = results[self.results[0]]
        return tuple(results[name] if name in results else first.new_empty(0) for name in self.results)


SIGNATURES = (
    Signature("attention", _DENSE, FORWARD_RESULTS),
    Signature("attention_backward", (*_DENSE, *_SAVED), DIFFERENTIABLE),
    Signature("varlen_attn", _PACKED, FORWARD_RESULTS[:2]),
    Signature("varlen_attn_backward", (*_PACKED, *_SAVED[:-1]), DIFFERENTIABLE[:-1]),
)


def signature_for(invocation: Invocation) -> Signature:
    return SIGNATURES[
        2 * isinstance(invocation.recipe.known, Longest) + invocation.job.startswith("backward")
    ]


def _text_of(options: CompileOptions | None) -> str:
    """Lines of `field=value`, of which a field that is a list may have several."""
    if options is None:
        return ""
    check_options(options)
    single = {"kernel": options.kernel, "intrinsic": options.intrinsic, "timeout": options.timeout}
    lines = [
        *[f"{name}={value}" for name, value in single.items() if value is not None],
        *[f"iree_flags={flag}" for flag in options.iree_flags],
        *[f"disabled_passes={name}" for name in options.disabled_passes],
    ]
    return "\n".join(lines)


def _options_of(text: str) -> CompileOptions | None:
    if not text:
        return None
    fields: dict[str, Any] = {"iree_flags": [], "disabled_passes": []}
    for name, _, value in (line.partition("=") for line in text.split("\n")):
        if name in fields:
            fields[name].append(value)
        else:
            fields[name] = float(value) if name == "timeout" else value
    return CompileOptions(**fields)

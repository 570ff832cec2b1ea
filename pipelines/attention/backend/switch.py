"""Sends PyTorch's own attention calls to our kernels.

The hook is a kernel for `aten::scaled_dot_product_attention` in PyTorch's dispatcher. That is above the
choice of a fused kernel, so it also works on a GPU for which PyTorch has none, and it reaches code that has
imported the function by name. Three callers never get to the dispatcher, and are redirected one by one: a
CausalBias, a jagged nested tensor, and the fused path of `nn.MultiheadAttention`.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self
from warnings import catch_warnings, warn

import torch
import torch.nested._internal.ops as jagged
from torch.nn.attention.bias import CausalBias

from layout_passes import __version__
from layout_passes.host.errors import KernelFault, RunError
from layout_passes.pipelines.attention.backend.operators import is_differentiating
from layout_passes.pipelines.attention.calls import attention_support
from layout_passes.pipelines.attention.inputs import named_inputs
from layout_passes.pipelines.attention.repeats import remember
from layout_passes.pipelines.attention.requests import Recipe
from layout_passes.pipelines.attention.routing import again, attend
from layout_passes.pipelines.attention.settings import settings_of
from layout_passes.pipelines.attention.tensors import is_watched, needs_gradient, needs_operator
from layout_passes.pipelines.errors import AttentionError, FallbackWarning
from layout_passes.pipelines.runtime.devices import device_name

__all__ = ["TorchSwitch"]

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# Inference mode skips the autograd keys, and vmap would take the operator apart before either.
_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutogradMeta", "FuncTorchVmapMode")
_KEYS_OF_NESTED = ("NestedTensorCPU", "NestedTensorCUDA", "AutogradNestedTensor")  # Only to say why not.

_switches: list[TorchSwitch] = []  # The last one decides.
_hooks = contextlib.ExitStack()
_changing = threading.Lock()


class _Thread(threading.local):
    has_fallen_back = False  # PyTorch's code for a CausalBias calls attention again.


_thread = _Thread()


class TorchSwitch:
    """It is on once it is made. `ours` and `fallbacks` count the calls, and `reasons` the latter by cause."""

    def __init__(self, device: Any, strict: bool) -> None:
        self.ours = 0
        self.reasons: Counter[str] = Counter()
        self._device, self._is_strict = device_name(device, None), strict
        self._first_of_kind: dict[str, str] = {}
        self._supported: dict[Hashable, bool] = {}
        with _changing:
            if not _switches:
                with contextlib.ExitStack() as hooks:  # If one fails, the others are taken back.
                    _install(hooks)
                    _hooks.push(hooks.pop_all())
            _switches.append(self)
            _tag_compiled_graphs()

    @property
    def fallbacks(self) -> int:
        return self.reasons.total()

    def __repr__(self) -> str:
        return f"<TorchSwitch: {self.ours} calls on our kernels, {self.fallbacks} on PyTorch's>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Switches it off. The counts stay."""
        with _changing:
            if self in _switches:
                _switches.remove(self)
                _tag_compiled_graphs()
                if not _switches:
                    _hooks.close()

    def _attend(
        self, pytorch: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        try:
            output = self._ours(*arguments, **keywords)
        except KernelFault:
            raise
        except (AttentionError, RunError) as refusal:
            if self._is_strict:
                raise AttentionError(
                    f"the switch is strict, and this attention is refused: {refusal}"
                ) from None
            reason = str(refusal)
        else:
            self.ours += 1
            return output
        self._note(reason)
        _thread.has_fallen_back = True
        try:
            return pytorch(*arguments, **keywords)
        finally:
            _thread.has_fallen_back = False

    def _ours(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Raises AttentionError, or RunError for the device."""
        state = torch._C
        if not (
            state._get_flash_sdp_enabled()
            or state._get_mem_efficient_sdp_enabled()
            or state._get_cudnn_sdp_enabled()
        ):
            raise AttentionError("sdpa_kernel asks for PyTorch's math kernel")
        scalars = dropout_p, is_causal, scale, enable_gqa
        others = None if is_watched() else (*scalars, self._device)
        if others and (results := again(others, query, key, value, attn_mask)):
            return results[0]
        settings = settings_of(is_causal, scale, enable_gqa, None, None, None, None, dropout_p)
        inputs = named_inputs(query, key, value, attn_mask)
        if query.is_cpu and self._device is None:
            raise AttentionError("the tensors are on the CPU: move them, or name a device, such as 'sim'")
        # Otherwise the call makes the same checks itself, and in time.
        if dropout_p or needs_gradient(inputs.values()) or needs_operator(inputs.values()):
            self._ask(inputs, scalars)
        return attend(Recipe(settings, None, self._device, None, None), inputs, False, others)

    def _ask(self, inputs: dict[str, Any], scalars: tuple[Any, ...]) -> None:
        """Raises what the call would find too late: in the backward pass, compiled, or with seeds drawn."""
        if is_differentiating():
            raise AttentionError(
                "PyTorch's hook does not work under torch.func's derivatives: call our "
                "scaled_dot_product_attention there"
            )
        backward, mask = needs_gradient(inputs.values()), inputs.get("attn_mask")
        kind = None
        if not is_watched() and all(type(x) is torch.Tensor and not x.is_nested for x in inputs.values()):
            layouts = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs.values()]
            kind = (*layouts, scalars, backward)
        if kind in self._supported:
            return
        arrays = inputs["query"], inputs["key"], inputs["value"], mask
        if not (answer := attention_support(*arrays, *scalars, device=self._device, backward=backward)):
            raise AttentionError(answer.reason)
        if kind:
            remember(self._supported, kind, True)

    def _note(self, reason: str) -> None:
        """Reasons that differ only in their shapes are one, or a decoder would give one for each length."""
        kind = re.sub(r"\b\d+\b", "", reason)
        is_new = kind not in self._first_of_kind
        self.reasons[self._first_of_kind.setdefault(kind, reason)] += 1
        if is_new:
            warn(f"PyTorch's own attention runs, because {reason}", FallbackWarning, stacklevel=4)


def _redirected(pytorch: Callable[..., Any]) -> Callable[..., Any]:
    def attention(*arguments: Any, **keywords: Any) -> Any:
        # An exported program keeps PyTorch's operator, and so runs anywhere.
        if not _switches or _thread.has_fallen_back or torch.compiler.is_exporting():
            return pytorch(*arguments, **keywords)
        return _switches[-1]._attend(pytorch, arguments, keywords)

    return attention


def _install(hooks: contextlib.ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    hooks.callback(library._destroy)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    kernel = _redirected(functools.partial(_OPERATOR._op_dk, composite))
    with catch_warnings(action="ignore"):  # That a kernel is overridden.
        for key in (*_KEYS, *_KEYS_OF_NESTED):
            library.impl(_OPERATOR, kernel, key)
    # torch.compile takes the operator apart itself where it is tracing without autograd.
    _OPERATOR.py_impl(composite)(kernel)
    hooks.callback(_OPERATOR._dispatch_cache.clear)
    hooks.callback(_OPERATOR.py_kernels.pop, composite)

    hooks.enter_context(_replaced(CausalBias, "_dispatch", staticmethod(_untraced(CausalBias._dispatch))))
    name = "jagged_scaled_dot_product_attention"
    hooks.enter_context(_replaced(jagged, name, _untraced(getattr(jagged, name))))
    hooks.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


def _tag_compiled_graphs() -> None:
    """Without a tag, torch.compile's cache on disk would serve a graph from another state of the switch."""
    config, mark = torch.compiler.config, " layout-passes "
    state = [f"{mark}{__version__} {each._device} {each._is_strict}" for each in _switches[-1:]]
    config.cache_key_tag = "".join([config.cache_key_tag.partition(mark)[0], *state])


def _untraced(pytorch: Callable[..., Any]) -> Callable[..., Any]:
    """For a Python function. torch.compile may trace into it, and could not follow the switch's own state."""
    redirected = _redirected(pytorch)

    def attention(*arguments: Any, **keywords: Any) -> Any:
        return (pytorch if torch.compiler.is_dynamo_compiling() else redirected)(*arguments, **keywords)

    return attention


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)

"""What users call. Torch and transformers are extras, so each function imports its module late."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.forks import NO_FORK
from layout_passes.pipelines.runtime.devices import check_device

if TYPE_CHECKING:
    from layout_passes.pipelines.attention.backend.switch import TorchSwitch

__all__ = ["fill_cache", "register_torch_operators", "register_transformers", "use_in_torch"]


def use_in_torch(device: Any = None, *, strict: bool = False) -> TorchSwitch:
    """From now on PyTorch's attention runs on our kernels, in every thread. In a `with`, to the block's end.

    Tensors on the CPU stay with PyTorch, unless `device` says where they go, such as "sim:gfx942". So does
    any call that the kernels cannot take, with a FallbackWarning. If `strict`, that raises AttentionError.
    """
    check_device(device)
    switch: TorchSwitch = _module("switch").TorchSwitch(device, strict)
    return switch


def register_transformers(device: Any = None) -> None:
    """After it, a model takes `attn_implementation="layout"`. `device` is as for the attention call."""
    check_device(device)
    _module("hugging_face").register(None if device is None else str(device))


def fill_cache(run: Callable[[], object], device: Any = None) -> int:
    """Calls `run`, and compiles every attention in it for any length. Returns the number of programs.

    Each attention gives zeros meanwhile. The tensors may be on the CPU or the meta device, and a `device`
    such as "hip:gfx942" needs no GPU here. Without one, it is that of each call.
    """
    if not callable(run):
        raise AttentionError(f"run is a {type(run).__name__}: pass a function, as in `lambda: model(inputs)`")
    with use_in_torch(device):
        return int(_module("ahead").compile_attentions(run, device))


def register_torch_operators() -> None:
    """The calls do it when they need to. Only a process that loads an exported program has to ask."""
    _module("operators")


def _module(name: str) -> ModuleType:
    try:
        with NO_FORK:
            return import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as missing:
        if missing.name not in ("torch", "transformers"):
            raise
        remedy = f"this call needs {missing.name}: pip install {missing.name}"
        raise ModuleNotFoundError(remedy, name=missing.name) from None

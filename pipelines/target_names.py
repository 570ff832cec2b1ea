"""The names that `--target` accepts, and the IREE flags that each stands for."""

from __future__ import annotations

import difflib
from dataclasses import dataclass

from layout_passes.pipelines.errors import OptionError


@dataclass(frozen=True)
class NamedTarget:
    architecture: str
    device: str
    """IREE's HAL device, which is also the runtime's driver."""
    iree_name: str
    """A product name where IREE knows one, because that tells it how many compute units there are."""

    @property
    def flag(self) -> str:
        """The IREE flag that takes `iree_name`."""
        return {"hip": "iree-rocm-target", "cuda": "iree-cuda-target"}[self.device]

    @property
    def device_names(self) -> tuple[str, ...]:
        """What IREE's flags call the devices and back ends that run this target."""
        return {"hip": ("hip", "rocm", "amdgpu"), "cuda": ("cuda",)}[self.device]


_AMD_PRODUCTS = {
    "gfx942": ("mi300a", "mi300x", "mi308x", "mi325x"),
    "gfx950": ("mi350x", "mi355x"),
    "gfx1100": ("rx7900xt", "rx7900xtx", "w7800", "w7900"),
    "gfx1201": ("r9700", "rx9070", "rx9070xt"),
}
# IREE has no sm_90, and Hopper runs sm_80 code.
_NVIDIA_PRODUCTS = {"sm_80": ("a100", "h100", "h200")}

ARCHITECTURES = (*_AMD_PRODUCTS, *_NVIDIA_PRODUCTS)

_TARGETS = {
    name: NamedTarget(architecture, "hip", name)
    for architecture, products in _AMD_PRODUCTS.items()
    for name in (architecture, *products)
} | {
    name: NamedTarget(architecture, "cuda", architecture)
    for architecture, products in _NVIDIA_PRODUCTS.items()
    for name in (architecture, *products)
}


def find_target(name: str) -> NamedTarget:
    """The target with this architecture or product name, in any case."""
    if target := _TARGETS.get(name.lower()):
        return target
    products = ", ".join(known for known in _TARGETS if known not in ARCHITECTURES)
    hint = "".join(
        f"did you mean {near}? " for near in difflib.get_close_matches(name.lower(), _TARGETS, n=1)
    )
    raise OptionError(
        f"unknown target '{name}': {hint}{'Use' if hint else 'use'} one of {', '.join(ARCHITECTURES)}, "
        f"or a product ({products}); "
        "for another GPU, give IREE's --iree-hal-target-device and --iree-rocm-target or --iree-cuda-target"
    )

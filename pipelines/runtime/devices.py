"""What `device=` means, given where the arrays are."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.products import PRODUCTS, architectures_run_by, find_hardware
from layout_passes.pipelines.errors import AttentionError
from layout_passes.pipelines.runtime.drivers import GPU_KINDS, Gpu, open_gpu
from layout_passes.pipelines.runtime.memory import HOST, Place

SIMULATOR = "sim"
SIMULATED_BY_DEFAULT = "gfx942"


@dataclass(frozen=True)
class Destination:
    """Where a call runs, and the record that its kernels are planned for."""

    kind: str
    index: int
    hardware: Hardware

    @property
    def target(self) -> str:
        return self.hardware.arch

    def __str__(self) -> str:
        return f"{self.kind}:{self.target}"

    def open(self) -> Gpu:
        """Raises RunError without a driver, and AttentionError if the GPU cannot run the target's code."""
        gpu = open_gpu(self.kind, self.index)
        if why := wrong_gpu(self.target, gpu.hardware, gpu.product, self.index):
            raise AttentionError(f"{why}: plan for the device '{self.kind}:{usual_name(gpu.hardware)}'")
        return gpu


def wrong_gpu(arch: str, found: Hardware, product: str, index: int = 0) -> str | None:
    """Why the GPU that a driver found cannot run code for `arch`, or None if it can."""
    if arch in architectures_run_by(found.arch):
        return None
    place = f"{found.device}:{index}"
    if arch == "sm_90a":
        needs = "compute capability 9.0 and a driver for CUDA 12.5 or later"
        return f"the kernels are for {arch}, which needs {needs}, but {place} ({product}) runs {found.arch}"
    return f"the kernels are for {arch}, but {place} is a {found.arch}"


def common_place(places: Mapping[str, Place]) -> Place | None:
    """Where all the arrays are, or None if there are only specs."""
    if len(set(places.values())) > 1:
        listed = ", ".join(f"{name} is on {_named(place)}" for name, place in places.items())
        raise AttentionError(f"{listed}: move them to one device")
    return next(iter(places.values()), None)


def _named(place: Place) -> str:
    return "the host" if place == HOST else f"{place[0]}:{place[1]}"


def device_name(device: Any, query: Any) -> str | None:
    """Our name for a `device` argument, which may be another library's name or object."""
    if device is None:
        return None
    name = str(device)
    if name == "cpu":
        return SIMULATOR
    if not isinstance(device, str) and device == getattr(query, "device", None):
        return None
    torch = sys.modules.get("torch")
    if torch is not None and torch.version.hip and re.fullmatch(r"cuda(:\d+)?", name):
        return name.replace("cuda", "hip")  # PyTorch for ROCm calls AMD's GPUs that.
    return name


def check_device(device: Any) -> None:
    """Raises what a call would for a `device` argument that names nothing. It opens no driver."""
    kind, _, detail = (name := device_name(device, None) or SIMULATOR).partition(":")
    if kind not in GPU_KINDS or (detail and not detail.isdecimal()):
        find_device(name, HOST)


def find_device(name: str | None, place: Place | None) -> Destination:
    """It opens the driver only if it has to ask what the GPU is."""
    if name is None and place is None:
        raise AttentionError(
            "there are no arrays for the device to follow: pass one, as in device='hip:gfx942'"
        )
    on_gpu = place if place != HOST else None
    kind, _, detail = (name or (on_gpu[0] if on_gpu else SIMULATOR)).partition(":")
    if kind not in (SIMULATOR, *GPU_KINDS) or (kind == SIMULATOR and detail.isdecimal()):
        raise AttentionError(
            f"device is '{name}', but must be hip, cuda or sim, with a target or a GPU's number after a "
            "colon if you like, as in 'sim:gfx942' or 'cuda:1'"
        )
    index = int(detail) if detail.isdecimal() else on_gpu[1] if on_gpu else 0
    if on_gpu and on_gpu != (kind, index):
        raise AttentionError(
            f"the arrays are on {_named(on_gpu)}, but device is '{name}': move them, or drop it"
        )
    if kind != SIMULATOR and (not detail or detail.isdecimal()):
        return Destination(kind, index, open_gpu(kind, index).hardware)
    try:
        target = find_hardware(detail or SIMULATED_BY_DEFAULT)
    except ValueError as error:
        raise AttentionError(f"device is '{name}': {error}") from None
    if kind not in (SIMULATOR, target.device):
        raise AttentionError(
            f"device is '{name}', but {kind} cannot run {detail}: use '{target.device}:{detail}'"
        )
    return Destination(kind, index, target)


def usual_name(hardware: Hardware) -> str:
    """One name for records that are equal, as those of gfx942 and of an MI300X are."""
    return next((each.name for each in nearest_named(hardware) if each == hardware), hardware.name)


def nearest_named(hardware: Hardware) -> list[Hardware]:
    """The architectures and the products whose code this GPU runs, those that suit it best first."""

    def distance(other: Hardware) -> tuple[bool, bool, int]:
        may_not_fit = other.shared_bytes_per_workgroup > hardware.shared_bytes_per_workgroup
        return may_not_fit, other.arch != hardware.arch, abs(other.units - hardware.units)

    archs = architectures_run_by(hardware.arch)
    family = (each for each in (*HARDWARE.values(), *PRODUCTS.values()) if each.arch in archs)
    return sorted(dict.fromkeys(family), key=distance)

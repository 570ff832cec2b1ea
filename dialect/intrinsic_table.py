"""The facts behind every MMA intrinsic that IREE has a layout for, and behind a few of our own."""

from __future__ import annotations

from typing import NamedTuple

__all__ = ["FACTS", "Axis", "Facts"]


class Axis(NamedTuple):
    """One dimension of an operand within a subgroup."""

    outer: int
    thread: int
    stride: int
    element: int


class Facts(NamedTuple):
    """Element types and axes of the lhs, rhs and accumulator."""

    types: tuple[str, str, str]
    axes: tuple[tuple[Axis, ...], tuple[Axis, ...], tuple[Axis, ...]]
    subgroup_size: int
    subgroups: int = 1  # That issue it together.
    is_scaled: bool = False


_Axes = tuple[tuple[Axis, ...], tuple[Axis, ...], tuple[Axis, ...]]


def _lanes(count: int, stride: int, element: int = 1, outer: int = 1) -> Axis:
    return Axis(outer, count, stride, element)


def _square(side: int, k: Axis, rows: Axis) -> _Axes:
    """AMD's pattern: neighbouring lanes run along M in the lhs, and along N in the rhs and accumulator."""
    across = _lanes(side, 1)
    return (across, k), (k, across), (rows, across)


_MFMA_ROWS = {16: _lanes(4, 16, 4), 32: _lanes(2, 32, 4, outer=4)}


def _mfma(side: int, k: int, k_outer: int = 1) -> _Axes:
    groups = 64 // side
    return _square(side, _lanes(groups, side, k // groups // k_outer, k_outer), _MFMA_ROWS[side])


def _block_mfma(side: int, k: int) -> _Axes:
    blocks = 64 // side
    block, across, depth = _lanes(blocks, side), _lanes(side, 1), _lanes(1, 0, k)
    leading = (block, _lanes(1, 0, 4)) if side == 4 else (_lanes(1, 0, blocks), _MFMA_ROWS[side])
    return (block, across, depth), (block, depth, across), (*leading, across)


def _wmma(k: int) -> _Axes:
    return _square(16, _lanes(2, 16, k // 2), _lanes(2, 16, 8))


def _mma_sync(k: int) -> _Axes:
    rows, depth = _lanes(8, 4, outer=2), _lanes(4, 1, k // 8, outer=2)
    return (rows, depth), (depth, _lanes(8, 4)), (rows, _lanes(4, 1, 2))


def _dense_on_sparse(k: int) -> _Axes:
    depth, across = _lanes(4, 16, k // 4), _lanes(16, 1)
    return (_lanes(8, 2), depth), (depth, across), (_lanes(4, 16, 2), across)


_F64_MFMA = _square(16, _lanes(4, 16), _lanes(4, 16, outer=4))
_F64_BLOCK_MFMA: _Axes = (
    (_lanes(4, 4), _lanes(4, 1), _lanes(4, 16)),
    (_lanes(4, 4), _lanes(4, 16), _lanes(4, 1)),
    (_lanes(4, 4), _lanes(4, 16), _lanes(4, 1)),
)
_RDNA3_WMMA = _square(16, _lanes(1, 0, 16), _lanes(2, 16, outer=8))

# Each word is ACC:LHS or ACC:LHS_RHS.
_HALF = "F32:F16 F32:BF16"
_WMMA_HALF = f"{_HALF} F16:F16 BF16:BF16"
_FNUZ = "F32:F8E5M2FNUZ F32:F8E5M2FNUZ_F8E4M3FNUZ F32:F8E4M3FNUZ F32:F8E4M3FNUZ_F8E5M2FNUZ"
_FP8 = "F32:F8E5M2 F32:F8E5M2_F8E4M3FN F32:F8E4M3FN F32:F8E4M3FN_F8E5M2"
_WMMA_FP8 = f"{_FP8} {_FP8.replace('F32:', 'F16:')}"

_ROWS: tuple[tuple[str, str, _Axes, str], ...] = (
    ("MFMA", "16x16x4", _mfma(16, 4), "F32:F32"),
    ("MFMA", "16x16x4", _F64_MFMA, "F64:F64"),
    ("MFMA", "16x16x8", _mfma(16, 8), "F32:BF16"),
    ("MFMA", "16x16x16", _mfma(16, 16), f"{_HALF} I32:I8"),
    ("MFMA", "16x16x32", _mfma(16, 32), f"{_HALF} {_FNUZ} {_FP8} I32:I8"),
    ("MFMA", "16x16x64", _mfma(16, 64), "I32:I8"),
    ("MFMA", "16x16x128", _mfma(16, 128), _FP8),
    ("MFMA", "32x32x4", _mfma(32, 4), "F32:BF16"),
    ("MFMA", "32x32x8", _mfma(32, 8), f"{_HALF} I32:I8"),
    ("MFMA", "32x32x16", _mfma(32, 16), f"{_HALF} {_FNUZ} {_FP8} I32:I8"),
    ("MFMA", "32x32x32", _mfma(32, 32), "I32:I8"),
    ("MFMA", "32x32x64", _mfma(32, 64), _FP8),
    ("MFMA", "4x4x1x16B", _block_mfma(4, 1), "F32:F32"),
    ("MFMA", "4x4x4x16B", _block_mfma(4, 4), f"{_HALF} I32:I8"),
    ("MFMA", "4x4x4x4B", _F64_BLOCK_MFMA, "F64:F64"),
    ("MFMA", "16x16x1x4B", _block_mfma(16, 1), "F32:F32"),
    ("MFMA", "16x16x4x4B", _block_mfma(16, 4), f"{_HALF} I32:I8"),
    ("MFMA", "32x32x1x2B", _block_mfma(32, 1), "F32:F32"),
    ("MFMA", "32x32x4x2B", _block_mfma(32, 4), f"{_HALF} I32:I8"),
    ("VMFMA", "16x16x32", _mfma(16, 32), "F32:F16"),
    ("VMFMA", "32x32x16", _mfma(32, 16), "F32:F16"),
    ("VMFMA", "16x16x32", _mfma(16, 32, k_outer=2), "F32:F8E4M3FNUZ"),
    ("VMFMA", "32x32x16", _mfma(32, 16, k_outer=2), "F32:F8E4M3FNUZ"),
    ("VDMFMA", "8x16x64x1", _dense_on_sparse(64), _HALF),
    ("VDMFMA", "8x16x64x2", _dense_on_sparse(64), _HALF),
    ("VDMFMA", "8x16x128x1", _dense_on_sparse(128), f"{_FP8} I32:I8"),
    ("VDMFMA", "8x16x128x2", _dense_on_sparse(128), f"{_FNUZ} I32:I8"),
    ("WMMAR3", "16x16x16", _RDNA3_WMMA, f"{_WMMA_HALF} I32:I8"),
    ("WMMAR4", "16x16x16", _wmma(16), f"{_WMMA_HALF} {_FP8} I32:I8"),
    ("WMMA", "16x16x4", _wmma(4), "F32:F32"),
    ("WMMA", "16x16x32", _wmma(32), _WMMA_HALF),
    ("WMMA", "16x16x64", _wmma(64), f"{_WMMA_FP8} I32:I8"),
    ("WMMA", "16x16x128", _wmma(128), _WMMA_FP8),
    ("NV_MMA_SYNC", "16x8x16", _mma_sync(16), f"{_HALF} F16:F16"),
    ("NV_MMA_SYNC", "16x8x32", _mma_sync(32), "F32:F8E4M3FN F32:F8E5M2"),
    # Each of a warpgroup's four warps has 16 of the 64 rows. These are its axes for every 8 columns of N.
    ("NV_WGMMA", "64xNx16", _mma_sync(16), _HALF),
)


def _mlir_type(word: str) -> str:
    return "f" + word[1:] if word.startswith("F8") else word.lower()


def _expand_rows() -> dict[str, Facts]:
    facts = {}
    for family, shape, axes, signatures in _ROWS:
        for signature in signatures.split():
            acc, inputs = signature.split(":")
            lhs, _, rhs = inputs.partition("_")
            types = (_mlir_type(lhs), _mlir_type(rhs or lhs), _mlir_type(acc))
            lanes, subgroups = 64 if "MFMA" in family else 32, 4 if family == "NV_WGMMA" else 1
            facts[f"{family}_{acc}_{shape}_{inputs}"] = Facts(types, axes, lanes, subgroups)
    # gfx950's, on fp4 with a power of two for every 32. Every such product is a bf16, which stands for it.
    for side, depth in ((16, 128), (32, 64)):
        name = f"MFMA_SCALE_F32_{side}x{side}x{depth}_MXFP4"
        facts[name] = Facts(("bf16", "bf16", "f32"), _mfma(side, depth), 64, is_scaled=True)
    return facts


FACTS = _expand_rows()

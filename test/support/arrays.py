"""Element types, seeded inputs, and how close a result must be."""

import ml_dtypes
import numpy as np

DTYPES = {
    "i1": np.bool_,
    "i4": ml_dtypes.int4,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}


def random_array(generator, shape, element, spread=1.0):
    """Floats with the standard deviation `spread`, or integers that fit a byte."""
    if element[0] == "i":
        return generator.integers(-128, 128, shape).astype(DTYPES[element])
    return (generator.standard_normal(shape) * spread).astype(DTYPES[element])


def random_arrays(*shapes, element="f16"):
    """An array of each shape, the same on every call."""
    generator = np.random.default_rng(0)
    return [random_array(generator, shape, element) for shape in shapes]


def arranged(array, axes, order):
    """An array over `axes` as one over `order`, of length 1 along the axes that it lacks."""
    moved = np.transpose(array, [axes.index(axis) for axis in order if axis in axes])
    return moved.reshape([array.shape[axes.index(axis)] if axis in axes else 1 for axis in order])


def relative_error(got, expected):
    """In the L2 norm."""
    got, expected = (np.asarray(each, np.float64) for each in (got, expected))
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def assert_close(got, expected, tolerance=2e-3):
    """The relative L2 error is within the tolerance, no element is far out, and infinities are the same."""
    got, expected = (np.asarray(each, np.float64) for each in (got, expected))
    assert got.shape == expected.shape
    assert not np.isnan(expected).any()
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    difference, expected = got[finite] - expected[finite], expected[finite]
    assert np.linalg.norm(difference) <= tolerance * np.linalg.norm(expected)
    assert np.abs(difference).max() <= 4 * tolerance * np.abs(expected).max()

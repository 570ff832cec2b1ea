"""However a band is written, it costs no dispatch of its own and the tiles outside it are skipped."""

import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from devices import DEVICE, obtain, on_targets, warnings_of

ROWS, KEYS, HEAD = 256, 320, 32
M, S = np.ogrid[:ROWS, :KEYS]
F16_LOWEST, F32_LOWEST = float(np.finfo(np.float16).min), float(np.finfo(np.float32).min)


def program(mask, mask_type, arguments="", rows=ROWS, keys=KEYS):
    query, cache = f"tensor<{rows}x{HEAD}xf16>", f"tensor<{keys}x{HEAD}xf16>"
    maps = ", ".join(
        f"affine_map<(m, n, k, s) -> ({x})>" for x in ("m, k", "s, k", "s, n", "", "m, s", "m, n")
    )
    return f"""
func.func @main(%q: {query}, %k: {cache}, %v: {cache}{arguments}) -> {query} {{
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %q, %c0 : {query}
  %keys = tensor.dim %k, %c0 : {cache}
  {mask}
  %scale = arith.constant 0.25 : f16
  %empty = tensor.empty({"%rows" * (rows == "?")}) : {query}
  %result = iree_linalg_ext.attention <{{indexing_maps = [{maps}]}}>
      ins(%q, %k, %v, %scale, %mask : {query}, {cache}, {cache}, f16, tensor<{rows}x{keys}x{mask_type}>)
      outs(%empty : {query}) {{
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  }} -> {query}
  return %result : {query}
}}"""


def computed(body, element="i1", arguments="", before="", dynamic=False):
    """A program whose mask is `%x`, which `body` computes from the indices %m and %s."""
    shape = ("?", "?") if dynamic else (ROWS, KEYS)
    tensor = f"tensor<{shape[0]}x{shape[1]}x{element}>"
    mask = f"""{before}
  %blank = tensor.empty({"%rows, %keys" * dynamic}) : {tensor}
  %mask = linalg.generic {{
      indexing_maps = [affine_map<(m, s) -> (m, s)>], iterator_types = ["parallel", "parallel"]}}
      outs(%blank : {tensor}) {{
  ^bb0(%old: {element}):
    %m = linalg.index 0 : index
    %s = linalg.index 1 : index
    {body}
    linalg.yield %x : {element}
  }} -> {tensor}"""
    return program(mask, element, arguments, *shape)


def additive(hidden, element):
    return computed(
        f"""%later = arith.cmpi sgt, %s, %m : index
    %hidden = arith.constant {hidden} : {element}
    %zero = arith.constant 0.0 : {element}
    %x = arith.select %later, %hidden, %zero : {element}""",
        element,
    )


def table(array, element):
    text = str(array.tolist()).lower() if element == "i1" else f'"0x{array.tobytes().hex()}"'
    return f"arith.constant dense<{text}> : tensor<{array.shape[0]}x{array.shape[1]}x{element}>"


@dataclass(frozen=True)
class Form:
    name: str
    text: str
    bias: np.ndarray  # What the mask adds to the scores, or whether it keeps them.
    extra_inputs: tuple = ()
    skips: bool = True

    def runs_on(self, target):
        return True

    def __str__(self):
        return self.name


def shifted(type, dynamic=False):
    """Key s is seen from row m if `s <= m + shift`, in a type that may wrap."""
    casts = (f"%{x}{x} = arith.index_cast %{x} : index to {type}\n" for x in "ms")
    body = f"%last = arith.addi %mm, %shift : {type}\n%x = arith.cmpi sle, %ss, %last : {type}"
    return computed("".join(casts) + body, arguments=f", %shift: {type}", dynamic=dynamic)


FLAWED = np.tri(ROWS, KEYS + 1, 1, dtype=bool)
FLAWED[-1] = np.arange(KEYS + 1) > 200
PADDING = np.arange(KEYS) % 7 != 3
WINDOW = np.where(abs(S - M) < 20, 0, -np.inf)
SCATTERED = np.where((M % 3 == 0) | (S % 2 == 0), F32_LOWEST, 0).astype(np.float32)
FORMS = [
    Form("comparison", computed("%x = arith.cmpi uge, %m, %s : index"), S <= M),
    Form(
        "negated_in_i64",
        computed("""%a = arith.index_cast %m : index to i64
    %b = arith.index_cast %s : index to i64
    %later = arith.cmpi slt, %a, %b : i64
    %true = arith.constant true
    %x = arith.xori %later, %true : i1"""),
        S <= M,
    ),
    Form("minus_infinity", additive("0xFC00", "f16"), S <= M),
    Form("lowest_f32", additive(f"{F32_LOWEST:.9e}", "f32"), S <= M),
    Form("lowest_f16", additive(F16_LOWEST, "f16"), S <= M),
    Form("mild_penalty", additive(-2.0, "f16"), np.where(S <= M, 0, -2.0), skips=False),
    Form("constant_triangle", program(f"%mask = {table(S <= M, 'i1')}", "i1"), S <= M),
    Form(
        "constant_window",
        program(f"%mask = {table(WINDOW.astype(ml_dtypes.bfloat16), 'bf16')}", "bf16"),
        abs(S - M) < 20,
    ),
    Form(
        "constant_of_no_band",
        program(f"%mask = {table(S % 5 != M % 3, 'i1')}", "i1"),
        S % 5 != M % 3,
        skips=False,
    ),
    Form(
        "dynamic_slice_of_a_triangle",
        program(
            f"""%table = {table(np.tri(384, dtype=bool), "i1")}
  %mask = tensor.extract_slice %table[0, 0] [%rows, %keys] [1, 1] : tensor<384x384xi1> to tensor<?x?xi1>""",
            "i1",
            rows="?",
            keys="?",
        ),
        S <= M,
    ),
    Form(
        "cached_prefix",
        computed(
            "%last = arith.addi %m, %prefix : index\n%x = arith.cmpi sle, %s, %last : index",
            before="%prefix = arith.subi %keys, %rows : index",
            dynamic=True,
        ),
        S <= M + KEYS - ROWS,
    ),
    Form(
        "offset_from_a_tensor_leaves_rows_empty",
        computed(
            "%last = arith.addi %m, %offset : index\n%x = arith.cmpi sle, %s, %last : index",
            arguments=", %given: tensor<1xi32>",
            before="""%number = tensor.extract %given[%c0] : tensor<1xi32>
  %offset = arith.index_cast %number : i32 to index""",
        ),
        S <= M - 150,
        (np.array([-150], np.int32),),
    ),
    Form("run_time_shift", shifted("i64"), S <= M + 9, (np.int64(9),)),
    Form("run_time_shift_in_i32", shifted("i32", dynamic=True), S <= M - 9, (np.int32(-9),)),
    Form("shift_that_wraps", shifted("i64"), (M <= 99) & (S >= 0), (np.int64(2**63 - 100),), skips=False),
    Form(
        "window_of_the_largest_integer",
        computed(
            """%distance = arith.subi %m, %s : index
    %near = arith.cmpi sle, %distance, %width : index
    %past = arith.cmpi sle, %s, %m : index
    %x = arith.andi %near, %past : i1""",
            arguments=", %width: index",
        ),
        S <= M,
        (np.int64(2**63 - 1),),
    ),
    Form(
        "dynamic_slice_that_reaches_a_flaw",
        program(
            f"""%table = {table(FLAWED, "i1")}
  %mask = tensor.extract_slice %table[0, 1] [%rows, %keys] [1, 1] : tensor<256x321xi1> to tensor<?x?xi1>""",
            "i1",
            rows="?",
            keys="?",
        ),
        FLAWED[:, 1:],
        skips=False,
    ),
    Form(
        "sliding_window",
        computed("""%width = arith.constant 50 : index
    %distance = arith.subi %m, %s : index
    %near = arith.cmpi slt, %distance, %width : index
    %past = arith.cmpi sge, %distance, %c0 : index
    %x = arith.andi %near, %past : i1"""),
        (S <= M) & (M - S < 50),
    ),
    Form(
        "causal_and_padding",
        computed(
            """%real = tensor.extract %padding[%s] : tensor<320xi1>
    %past = arith.cmpi sle, %s, %m : index
    %x = arith.andi %real, %past : i1""",
            arguments=", %padding: tensor<320xi1>",
        ),
        (S <= M) & PADDING,
        (PADDING,),
    ),
    Form(
        "finite_input_hiding_whole_rows",
        program("", "f32", f", %mask: tensor<{ROWS}x{KEYS}xf32>"),
        SCATTERED,
        (SCATTERED,),
        skips=False,
    ),
]


@pytest.mark.parametrize(("form", "target"), on_targets(FORMS))
def test_mask(form, target):
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal((length, HEAD)).astype(np.float16) for length in (ROWS, KEYS, KEYS)]
    query, key, value = (array.astype(np.float64) for array in arrays)
    scores = query @ key.T * 0.25 + (
        np.where(form.bias, 0, -np.inf) if form.bias.dtype == bool else form.bias
    )
    peaks = scores.max(axis=1, keepdims=True)
    weights = np.exp(scores - np.where(np.isfinite(peaks), peaks, 0))
    expected = weights @ value / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)

    runnable, inputs = obtain(form.text, target), [*arrays, *form.extra_inputs]
    (result,) = runnable.run(inputs, DEVICE)
    assert np.linalg.norm(result - expected) < 2e-3 * np.linalg.norm(expected)
    assert not result[~np.isfinite(peaks[:, 0])].any()
    if DEVICE == "sim":
        (counts,) = runnable.count(inputs)
        share = counts.mma_flops / (4 * ROWS * KEYS * HEAD)
        assert (0 < share < 0.9) if form.skips else share >= 1


def test_a_mask_that_stays_in_memory_is_warned_of():
    text = computed(
        """%one = arith.constant 1 : index
    %period = arith.addi %m, %one : index
    %phase = arith.remui %s, %period : index
    %x = arith.cmpi eq, %phase, %shift : index""",
        arguments=", %shift: index",
    )
    said = warnings_of(text, "gfx942", iree_flags=["--compile-to=flow"])
    assert re.search("computed into memory .*81,920 bytes.* takes arith.remui for each", said)

"""ONNX Runtime's GroupQueryAttention, through IREE's importer to the simulator, against ONNX Runtime."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from model_support import attention_kernels
from onnx_support import RANDOM, by_onnx_runtime, compiled_together, floats, model_of, widened
from support.arrays import assert_close

pytestmark = pytest.mark.torch

OP, OPSET = "GroupQueryAttention", 21
HEADS, KEY_HEADS, SIZE, POSITIONS = 6, 2, 32, 700


@dataclass(frozen=True)
class Step:
    """One call. `lengths` count each sequence's past and new tokens, without padding."""

    rows: int
    past: int | None
    lengths: tuple[int, ...]
    attributes: dict = field(default_factory=dict)
    packed: bool = False
    pairs: int = 0
    """Of columns that the rotary embedding turns."""
    position_ids: bool = False
    bias: tuple[int, int] | None = None
    """Its batch size and heads."""
    sinks: bool = False
    query_lengths: tuple[int, ...] | None = None

    @property
    def all_attributes(self):
        return {
            "num_heads": HEADS,
            "kv_num_heads": KEY_HEADS,
            "do_rotary": int(self.pairs > 0),
            **self.attributes,
        }

    @property
    def starts(self):
        return np.maximum(np.subtract(self.lengths, self.query_lengths or self.rows), 0)

    def inputs(self):
        """What the past holds beyond each sequence's own tokens is NaN."""
        batch, total = len(self.lengths), max(self.rows, *self.lengths)
        new = [floats(batch, self.rows, heads * SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
        angles = RANDOM.uniform(0, 7, (POSITIONS, self.pairs))
        inputs = [
            *([np.concatenate(new, -1), None, None] if self.packed else new),
            *(None if self.past is None else floats(batch, KEY_HEADS, self.past, SIZE) for _ in "kv"),
            np.array(self.lengths, np.int32) - 1,
            np.array(total, np.int32),
            *(each(angles).astype(np.float16) if self.pairs else None for each in (np.cos, np.sin)),
            RANDOM.integers(0, POSITIONS // 2, (batch, self.rows)) if self.position_ids else None,
            floats(*self.bias, self.rows, total) if self.bias else None,
            floats(HEADS) + 2 if self.sinks else None,
            *[None] * 4,
            self.query_lengths and np.array(self.query_lengths, np.int32),
        ]
        for past in inputs[3:5] if self.past else ():
            for sequence, start in zip(past, self.starts, strict=True):
                sequence[:, start:] = np.nan
        while inputs[-1] is None:
            inputs.pop()
        return inputs

    def expected(self, inputs):
        return by_onnx_runtime(OP, inputs, self.all_attributes, OPSET, 3)

    def compile(self, folder, dynamic=(), **options):
        """The sizes in `dynamic` are left open."""
        inputs = self.inputs()
        outputs = [each.astype(np.float16) for each in self.expected(inputs)]
        model = model_of(OP, inputs, self.all_attributes, OPSET, outputs, dynamic)
        program, result = compiled_together([model], folder, **options)
        assert len(attention_kernels(result)) == 1
        assert not result.warnings  # There would be one for a mask in memory, or for no matrix instructions.
        return program

    def check(self, program):
        inputs = self.inputs()
        output, *presents = program.run([each for each in inputs if each is not None])
        wanted, *wanted_presents = self.expected(inputs)
        is_real = np.arange(self.rows) < np.array(self.query_lengths or self.lengths)[:, None]
        assert_close(output[is_real], wanted[is_real])
        for got, wanted in zip(presents, wanted_presents, strict=True):
            assert_close(got, wanted, 5e-4)


STATIC = {
    "a padded prompt without a past": (Step(40, None, (40, 9, 1), {"scale": 0.3}), "gfx1100"),
    "a packed prompt in a buffer, half turned": (
        Step(40, 70, (23, 40), {"local_window_size": 7, "rotary_interleaved": 1}, packed=True, pairs=8),
        "gfx950",
    ),
    "a chunk in a buffer, capped before its bias": (
        Step(20, 70, (53,), {"softcap": 1.5}, packed=True, bias=(1, HEADS)),
        "sm_80",
    ),
    "a step that grows the cache": (Step(1, 36, (37, 5, 1), pairs=16, position_ids=True), "gfx1201"),
    "a step in a split cache": (
        Step(1, 640, (600, 130), {"softcap": 2.0, "local_window_size": 300}),
        "sm_90a",
    ),
    "padded chunks": (Step(20, 70, (50, 3, 33), pairs=16, query_lengths=(20, 3, 0)), "gfx942"),
    "sinks and a window": (Step(40, 0, (40, 22), {"local_window_size": 16}, pairs=16, sinks=True), "sm_90a"),
    "a smooth softmax": (Step(1, 20, (4, 2), {"smooth_softmax": 1}), "gfx908"),
    "both directions": (Step(20, 20, (20, 9), {"causal": 0}, bias=(2, 1)), "gfx90a"),
}


@pytest.mark.parametrize("case", STATIC)
def test_static_sizes(tmp_path, case):
    step, target = STATIC[case]
    step.check(step.compile(tmp_path, target=target))


CALLS = {
    "a first prompt, with an empty past": (20, 0, (20, 7, 13)),
    "a step that grows the cache": (1, 20, (21, 8, 14)),
    "a chunk that grows it": (18, 21, (39,)),
    "a first prompt in a buffer": (20, 50, (11, 20)),
    "a step in a buffer": (1, 50, (12, 21)),
    "a chunk in a buffer": (5, 50, (50,)),
    "a first prompt of one token": (1, 0, (1,)),
}
ALL_ELSE = {"pairs": 8, "position_ids": True, "bias": (1, 1), "sinks": True}
DYNAMIC = {
    "as Llama": ({"packed": True, "pairs": 16}, "gfx942"),
    "with all else": ({"attributes": {"local_window_size": 9, "softcap": 3.0}, **ALL_ELSE}, "sm_80"),
}


@pytest.mark.parametrize("case", DYNAMIC)
def test_one_program_takes_prompts_chunks_and_steps(tmp_path, case):
    features, target = DYNAMIC[case]
    program = Step(13, 19, (13, 9, 7), **features).compile(tmp_path, dynamic=(3, 13, 19), target=target)
    for sizes in CALLS.values():
        Step(*sizes, **features).check(program)


def test_a_sequence_costs_its_own_length_and_not_the_buffers(tmp_path):
    program = Step(32, 1024, (1024,)).compile(tmp_path)

    def flops(length):
        return sum(each.mma_flops for each in program.count(Step(32, 1024, (length,)).inputs()))

    assert 0 < flops(128) <= flops(1024) / 6


def test_a_sequence_that_does_not_fit_is_nan_and_harms_no_other(tmp_path):
    """The simulator would stop at a read outside a tensor. ONNX Runtime refuses each of these."""
    step = Step(1, 20, (21, 5, 9, 9, 9), pairs=16, position_ids=True)
    program, inputs = step.compile(tmp_path, target="sm_80"), step.inputs()
    expected, *_ = step.expected(inputs)
    last_keys, positions = inputs[5], inputs[9]
    last_keys[1:3], positions[3:, 0] = (21, 2**31 - 1), (POSITIONS, -1)
    output, *_ = program.run([each for each in inputs if each is not None])
    assert_close(output[0], expected[0])
    assert np.isnan(output[1:]).all()


# Language models are exported so: both lengths come from a mask of the tokens, and the layers share them.
LAYERS = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
main(T[b, s, 192] x, T[b, s, 64] k, T[b, s, 64] v, int64[b, t] mask, T[b, 2, p, 32] past)
    => (T[b, s, 192] z, T[b, 2, t, 32] k1, T[b, 2, t, 32] v1, T[b, 2, t, 32] k2, T[b, 2, t, 32] v2)
    <T[b, s, 192] y>
{
    one = Constant<value = int64[1] {1}>()
    lengths = ReduceSum(mask, one)
    wide_last = Sub(lengths, one)
    last = Cast<to = 6>(wide_last)
    shape = Shape(mask)
    axis = Constant<value = int64 {1}>()
    wide_total = Gather(shape, axis)
    total = Cast<to = 6>(wide_total)
    y, k1, v1 = com.microsoft.GroupQueryAttention<HEADS>(x, k, v, past, past, last, total)
    z, k2, v2 = com.microsoft.GroupQueryAttention<HEADS>(y, v, k, past, past, last, total)
}
""".replace("HEADS", "num_heads = 6, kv_num_heads = 2")


def test_lengths_that_come_from_a_mask_are_not_read_back_to_the_host(tmp_path):
    import onnx.parser
    import onnxruntime

    narrow, wide = (onnx.parser.parse_model(LAYERS.replace("T[", each)) for each in ("float16[", "float["))
    program, _ = compiled_together(
        [narrow], tmp_path, iree_flags=(f"--dump-compilation-phases-to={tmp_path}",)
    )
    (host,) = tmp_path.glob("*.flow.mlir")
    assert "flow.tensor.load" not in host.read_text()
    mask = (np.arange(10) < np.array([[10], [4]])).astype(np.int64)
    inputs = [floats(2, 1, 192), floats(2, 1, 64), floats(2, 1, 64), mask, floats(2, 2, 9, 32)]
    feeds = dict(zip((each.name for each in wide.graph.input), widened(inputs), strict=True))
    expected = onnxruntime.InferenceSession(wide.SerializeToString()).run(None, feeds)
    for got, wanted in zip(program.run(inputs), expected, strict=True):
        assert_close(got, wanted)

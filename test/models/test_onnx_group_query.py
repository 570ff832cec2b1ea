"""ONNX Runtime's GroupQueryAttention, through IREE's importer to the simulator, against ONNX Runtime."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from model_support import attention_kernels
from onnx_support import RANDOM, by_onnx_runtime, compiled_together, floats, model_of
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

    def inputs(self):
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
DYNAMIC = {
    "as Llama": (Step(5, 11, (16, 9, 7), packed=True, pairs=16), "gfx942"),
    "with all else": (
        Step(
            5,
            11,
            (16, 9, 7),
            {"local_window_size": 9, "softcap": 3.0},
            pairs=8,
            position_ids=True,
            bias=(1, 1),
        ),
        "sm_80",
    ),
}


@pytest.mark.parametrize("case", DYNAMIC)
def test_one_program_takes_prompts_chunks_and_steps(tmp_path, case):
    step, target = DYNAMIC[case]
    program = replace(step, rows=13, lengths=(13, 9, 7), past=19).compile(
        tmp_path, (3, 13, 19), target=target
    )
    for rows, past, lengths in CALLS.values():
        replace(step, rows=rows, past=past, lengths=lengths).check(program)

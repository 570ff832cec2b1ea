"""The call, plans and gradients on NumPy arrays, in the simulator."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby

import numpy as np
import pytest
from attention_cases import CASES, TOLERANCES, assert_close
from support.reference import attend

from layout_passes.pipelines import (
    ArraySpec,
    AttentionError,
    AttentionPlan,
    CompileOptions,
    CompileWarning,
    Diagnostic,
    LayoutError,
    RunError,
    plan_attention,
)
from layout_passes.pipelines import scaled_dot_product_attention as attention
from layout_passes.pipelines.attention import building, compiled, engines, programs
from layout_passes.pipelines.attention.asking import planner_problem
from layout_passes.pipelines.compile import compile_source
from layout_passes.pipelines.driver.messages import PlannerLimit
from layout_passes.pipelines.runtime.arrays import host_memory, library_of
from layout_passes.pipelines.versions import iree_versions

PLAIN = CASES["plain"]


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(engines, "build", lambda variant, *_: pytest.fail(f"it compiled {variant}"))


@pytest.mark.parametrize(
    ("name", "target"),
    [("plain", "gfx942"), ("decode", "gfx950"), ("strided", "gfx1201"), ("unequal-groups", "gfx1100")],
)
def test_output_is_right(name, target):
    case = CASES[name]
    inputs = case.arrays()
    output = attention(*inputs, **case.settings, device=f"sim:{target}")
    assert output.dtype == inputs[0].dtype
    assert_close(output, attend(*inputs, **case.settings).output)


@pytest.mark.parametrize(
    ("name", "target"), [("causal-grouped", "gfx950"), ("float-mask-broadcast", "gfx942")]
)
def test_lse_and_gradients_are_right(name, target):
    case = CASES[name]
    inputs = case.arrays()
    plan = plan_attention(*inputs, **case.settings, device=f"sim:{target}", backward=True)
    wanted = attend(*inputs, **case.settings)
    output, lse = plan.execute(*inputs, return_lse=True)
    assert_close(output, wanted.output)
    assert_close(lse, wanted.lse)
    np.testing.assert_array_equal(plan.execute(*inputs), output)
    given = np.random.default_rng(1).standard_normal(output.shape).astype(output.dtype)
    ours = plan.backward(*inputs, output=output, lse=lse, grad_output=given)
    for got, exact in zip(ours, wanted.gradients(given), strict=True):
        assert_close(got, exact, 2 * TOLERANCES[case.dtype])


@pytest.mark.search
def test_the_query_describes_the_kernels_that_the_planner_is_given(monkeypatch, tmp_path):
    found = []

    def compile_and_note(*arguments, **keywords):
        result = compile_source(*arguments, **keywords)
        found.append([kernel.planning.problem for kernel in result.kernels if kernel.planning][-1])
        return result

    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(building, "compile_source", compile_and_note)
    specs = [ArraySpec((None, 2, None, size), "float16") for size in (32, 32, 20)]
    plan = plan_attention(*specs, device="hip:gfx1201", backward=True)
    for program, real in zip(plan._programs, found, strict=True):
        asked = planner_problem(program.variant)
        products = tuple(replace(each, twin=None) for each in real.products)  # A twin only saves room.
        assert (asked.products, asked.results, asked.softmax) == (products, real.results, real.softmax)
        assert asked.extents[2:] == real.extents[2:]


def text_of(program, suffix):
    (text,) = (data.decode() for name, data in program.files.items() if name.endswith(suffix))
    return text


def kernels_with_mfma(program):
    return sum("v_mfma" in kernel for kernel in text_of(program, ".rocmasm").split(".amdhsa_kernel "))


def test_the_backward_pass_is_on_the_matrix_cores_and_its_memory_is_linear():
    case = CASES["causal-grouped"]
    backward = plan_attention(*case.arrays(), **case.settings, device="sim:gfx950", backward=True)._programs[
        1
    ]
    assert kernels_with_mfma(backward) == 2
    inputs = backward.variant.inputs
    offsets_and_strides = [8] * sum(1 + len(backward.variant.strided_loops(each)) for each in inputs)

    def allocated(length):
        arguments = [*[0] * len(inputs), 1, length, length, 0, *offsets_and_strides, *[1] * 10, 0]
        return sum(backward.schedule.evaluate(arguments).allocations)

    assert allocated(1 << 17) == 128 * allocated(1 << 10) > 0


@pytest.mark.search
def test_the_gradient_of_a_mask_is_on_the_matrix_cores():
    case = CASES["float-mask-broadcast"]
    plan = plan_attention(*case.arrays(), **case.settings, device="sim:gfx942", backward=True)
    variant = replace(plan._programs[1].variant, mask_gradient="of scores")
    assert kernels_with_mfma(building.compile_variant(variant, "mma", CompileOptions(target="gfx942"))) == 4


@pytest.mark.search
def test_on_hopper_no_weight_waits_for_a_read_behind_the_scores():
    specs = [ArraySpec((4, 16, 4096, 128), "float16")] * 3
    ptx = text_of(plan_attention(*specs, device="cuda:sm_90a", backward=True)._programs[1], ".ptx")
    found = re.findall(r"ld\.shared\.v2|wgmma\.commit|wgmma\.wait\S+\s+\d|ex2", ptx.split(".entry")[-1])
    step = [" ".join(name.replace("_group.sync.aligned", "").split()) for name, _ in groupby(found)]
    assert step[:6] == ["ld.shared.v2", "wgmma.commit", "wgmma.wait 1", "ex2", "ld.shared.v2", "wgmma.wait 0"]


def test_lengths_batch_sizes_and_strides_share_one_program(monkeypatch):
    attention(*PLAIN.arrays())
    forbid_compiling(monkeypatch)
    rng = np.random.default_rng(0)
    for batch, rows, keys in [(1, 2, 1), (3, 16, 64), (1, 129, 65), (2, 5, 200)]:
        query, key, value = (rng.standard_normal((batch, n, 2, 32)).astype("f2") for n in (rows, keys, keys))
        inputs = [query.swapaxes(1, 2), key.swapaxes(1, 2)[:1], value.swapaxes(1, 2)[:, :, ::-1]]
        assert_close(attention(*inputs), attend(*inputs).output)


def test_anything_with_dlpack_is_taken():
    class Wrapped:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    inputs = PLAIN.arrays()
    np.testing.assert_array_equal(attention(*map(Wrapped, inputs)), attention(*inputs))


def test_numpys_own_kinds_of_array_are_read_by_value_or_refused(tmp_path):
    query, key, value = inputs = PLAIN.arrays()
    np.save(tmp_path / "value", value)
    swapped, mapped = key.astype(key.dtype.newbyteorder()), np.load(tmp_path / "value.npy", mmap_mode="r")
    np.testing.assert_array_equal(attention(query, swapped, mapped), attention(*inputs))
    with pytest.raises(AttentionError, match=r"key is a MaskedArray, a subclass of numpy\.ndarray"):
        attention(query, np.ma.masked_less(key, 0), value)


def test_the_device_may_be_the_querys_own():
    inputs = PLAIN.arrays()
    np.testing.assert_array_equal(attention(*inputs, device=inputs[0].device), attention(*inputs))


def read_the_lowest_bit(stages):
    from iree.compiler.dialects import arith

    programs._is_true = lambda builder, byte: builder.value(arith.TruncIOp, builder.type("i1"), byte)
    return stages


def test_a_plan_of_the_first_format_takes_any_true_byte(monkeypatch, tmp_path, sabotage):
    """Its kernels, like these, look at the lowest bit."""
    case = CASES["decode"]
    inputs = case.arrays()
    sabotage(read_the_lowest_bit)
    with monkeypatch.context() as old:
        old.setattr(compiled, "FORMAT_VERSION", 1)
        old.setattr(
            compiled, "asdict", lambda x: {k: v for k, v in asdict(x).items() if k != "reads_low_bit"}
        )
        plan_attention(*inputs, **case.settings, device="sim").save(tmp_path / "plan")
    AttentionPlan.load(tmp_path / "plan").save(tmp_path / "again")
    output = AttentionPlan.load(tmp_path / "again").execute(*inputs)
    assert_close(output, attend(*inputs, **case.settings).output)


def test_a_boolean_mask_reaches_the_kernel_as_it_is():
    case = CASES["decode"]
    *inputs, mask = case.arrays()
    (program,) = plan_attention(*inputs, mask, **case.settings, device="sim:gfx950")._programs
    passed = host_memory(library_of(mask).view("attn_mask", np.broadcast_to(mask, (2, 8, 1, 300))))
    assert program.variant.mask.type == "i8"
    assert (passed.ctypes.data, passed.nbytes) == (mask.ctypes.data, mask.nbytes)


def test_empty_arrays_need_no_kernel(monkeypatch):
    forbid_compiling(monkeypatch)
    query, key, value = PLAIN.arrays()
    assert attention(query[:, :, :0], key, value).shape == (2, 2, 0, 32)
    assert attention(query[:0], key[:0], value[:0]).shape == (0, 2, 37, 32)
    output, lse = attention(query, key[:, :, :0], value[:, :, :0], return_lse=True)
    assert output.shape == query.shape and not output.any() and (lse == -np.inf).all()


def test_the_plain_engine_takes_over_with_a_warning():
    inputs = [each.astype(np.float32) for each in CASES["matrices"].arrays()]
    with pytest.warns(CompileWarning, match="slower tile engine, because gfx1100 has no matrix") as caught:
        output = attention(*inputs, scale=0.0, device="sim:gfx1100")
    assert caught[0].filename == __file__
    assert_close(output, np.broadcast_to(inputs[2].mean(dtype=np.float64), (5, 1)))


def test_an_added_engine_is_tried_in_its_turn(monkeypatch, tmp_path):
    (program,) = plan_attention(*PLAIN.arrays())._programs

    class Cramped:
        name, obstacle = "cramped", lambda *_: None

        def build(self, variant, options):
            raise LayoutError([PlannerLimit("error", None, 0, 0, "it cannot be planned", reason="no room")])

    class Borrowing(Cramped):
        name, build = "borrowing", lambda *_: program

    monkeypatch.setattr(engines, "ENGINES", [Cramped(), Borrowing(), *engines.ENGINES])
    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path))
    with pytest.warns(CompileWarning, match="no plan for the cramped engine: no room"):
        assert_close(attention(*PLAIN.arrays()), attend(*PLAIN.arrays()).output)


def leave_no_registers(stages):
    """This and the next two run in the compile's process."""
    from layout_passes.planning import planner

    planner._register_limit = lambda plan, hardware: hardware.max_registers if plan.lanes else 0
    return stages


def refuse_layouts(stages):
    from layout_passes.guards.verify_layouts import VerifyLayouts

    VerifyLayouts.run_on_function = lambda _, function: [Diagnostic.at(function.location, "a wrong layout")]
    return stages


def crash(stages):
    from layout_passes.planning import planner

    planner.mma_tilings = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return stages


def in_turn(first, second, stages):
    return second(first(stages))


@pytest.fixture
def sabotage(monkeypatch, tmp_path):
    """Makes a function run at the start of each compile for the matrix cores."""
    monkeypatch.setenv("LAYOUT_CACHE_DIR", str(tmp_path))

    def install(function):
        def compile_with(source, options, edit_stages, **others):
            edit = partial(in_turn, function, edit_stages) if options.kernel == "mma" else edit_stages
            return compile_source(source, options, edit_stages=edit, **others)

        monkeypatch.setattr(building, "compile_source", compile_with)

    return install


@pytest.mark.search
def test_a_limit_of_the_planner_leads_to_the_plain_engine(sabotage):
    sabotage(leave_no_registers)
    with pytest.warns(CompileWarning, match="slower tile engine, because .* no tiling for the matrix cores"):
        assert plan_attention(*PLAIN.arrays()).engine == "tile"


@pytest.mark.parametrize(("fault", "message"), [(refuse_layouts, "a wrong layout"), (crash, "IREE died")])
def test_any_other_failure_is_raised_and_leaves_no_entry(sabotage, tmp_path, fault, message):
    sabotage(fault)
    with pytest.raises(LayoutError, match=message):
        attention(*PLAIN.arrays())
    assert not os.listdir(tmp_path)


def test_a_simulation_that_would_take_too_long_is_refused():
    huge = np.broadcast_to(np.zeros(32, np.float16), (8, 2, 1 << 16, 32))
    with pytest.raises(RunError, match="simulating this attention would take about"):
        attention(huge, huge, huge)


class TestPlans:
    @pytest.fixture
    def plan(self):
        return plan_attention(*[ArraySpec((None, 2, None, 32), np.float16)] * 3, device="hip:gfx942")

    def test_a_saved_plan_and_a_filled_cache_work_without_the_compiler(self, plan, tmp_path):
        plan.save(tmp_path / "plan")
        np.savez(tmp_path / "inputs", *PLAIN.arrays())
        script = """if True:
            import sys
            sys.modules["iree.compiler"] = None
            import numpy as np
            from layout_passes.pipelines import AttentionPlan, scaled_dot_product_attention
            inputs = list(np.load("inputs.npz").values())
            output = AttentionPlan.load("plan").execute(*inputs, device="sim")
            np.savez("outputs", output, scaled_dot_product_attention(*inputs))
            np.save("row", scaled_dot_product_attention(inputs[0][:, :, :1], *inputs[1:]))
            scaled_dot_product_attention(*inputs, is_causal=True)
        """
        run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
        assert "the plan cache has no forward program for these arguments, and compiling needs" in run.stderr
        for output in np.load(tmp_path / "outputs.npz").values():
            assert_close(output, attend(*PLAIN.arrays()).output)
        assert_close(np.load(tmp_path / "row.npy"), attend(*PLAIN.arrays()).output[:, :, :1])
        loaded = AttentionPlan.load(tmp_path / "plan")
        assert (loaded.target, loaded.engine) == ("gfx942", "mma")
        assert loaded.compiler_version == iree_versions()["iree-base-compiler"]

    def test_a_plan_for_any_length_decodes_too(self, plan):
        query, key, value = PLAIN.arrays()
        inputs = [query[:, :, :1], key, value]
        assert_close(plan.execute(*inputs, device="sim"), attend(*inputs).output)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda x: x.astype(np.float32), "it is for type f16, not f32"),
            (lambda x: x[..., :16], r"head sizes \(32, 32\), not \(16, 16\)"),
            (lambda x: x[:, :1], "query heads 2, not 1"),
            (lambda x: np.asfortranarray(x), "the last dimension of query to be contiguous"),
            (
                lambda x: np.pad(x, [(0, 0)] * 3 + [(0, 1)])[..., :32],
                "rows of query to start and end at multiples of 8",
            ),
        ],
    )
    def test_arrays_that_do_not_fit_are_refused(self, plan, change, message):
        with pytest.raises(AttentionError, match=message):
            plan.execute(*map(change, PLAIN.arrays()), device="sim")

    def test_what_was_not_planned_is_refused(self, plan):
        with pytest.raises(AttentionError, match="build it with return_lse=True"):
            plan.execute(*PLAIN.arrays(), return_lse=True, device="sim")
        with pytest.raises(AttentionError, match="the plan is for gfx942, so it cannot run on sim:gfx950"):
            plan.execute(*PLAIN.arrays(), device="sim:gfx950")

    def test_unreadable_files_are_refused(self, plan, tmp_path, monkeypatch):
        with pytest.raises(AttentionError, match=r"cannot read .*No such file"):
            AttentionPlan.load(tmp_path / "plan")
        with pytest.raises(AttentionError, match=r"cannot write .*No such file"):
            plan.save(tmp_path / "absent" / "plan")
        plan.save(tmp_path / "plan")
        (tmp_path / "cut").write_bytes((tmp_path / "plan").read_bytes()[:-1])
        with pytest.raises(AttentionError, match="is damaged"):
            AttentionPlan.load(tmp_path / "cut")
        monkeypatch.setattr("layout_passes.pipelines.attention.compiled.FORMAT_VERSION", 1)
        with pytest.raises(AttentionError, match="version 5 of the format, and this release reads up to 1"):
            AttentionPlan.load(tmp_path / "plan")

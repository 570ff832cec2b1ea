"""A GPU's record, from its name to IREE's attribute and back."""

import json
import pickle
import re
from dataclasses import replace

import pytest
from iree.compiler import ir
from support.attention import Attention
from support.paths import SAMPLES

from layout_passes.dialect.hardware import HARDWARE, Hardware
from layout_passes.dialect.products import PRODUCTS, find_hardware, for_device
from layout_passes.dialect.target import device_targets, read_target, target_of
from layout_passes.pipelines import CompileOptions, LayoutError, OptionError, compile_file, compile_string
from layout_passes.pipelines.target_names import target_attribute

pytestmark = pytest.mark.usefixtures("context")


def written(arch="gfx942", backend='"rocm", "rocm-hsaco-fb"', shared=65536, chip=""):
    return (
        f'#hal.executable.target<{backend}, {{iree_codegen.target_info = #iree_gpu.target<arch = "{arch}", '
        'features = "", wgp = <compute = fp32, storage = b32, subgroup = shuffle, '
        "mma = [<MFMA_F32_32x32x8_F16>], subgroup_size_choices = [64], max_workgroup_sizes = [512, 512, 64], "
        f"max_thread_count_per_workgroup = 512, max_workgroup_memory_bytes = {shared}, "
        f"max_workgroup_counts = [65535, 65535, 65535]>{chip}>}}>"
    )


def read(text):
    return read_target(ir.Attribute.parse(text))


@pytest.mark.parametrize(
    ("name", "arch", "units", "chiplets"),
    [
        ("gfx942", "gfx942", 304, 8),
        ("MI308X", "gfx942", 80, 4),
        ("AMD Instinct MI300A", "gfx942", 228, 6),
        ("mi250", "gfx90a", 104, 1),
        ("Radeon RX 7600 XT", "gfx1102", 16, 1),
        ("AMD Radeon 760M Graphics", "gfx1103", 4, 1),
        ("Radeon AI PRO R9700", "gfx1201", 32, 1),
        ("strix-halo", "gfx1151", 20, 1),
        ("a100", "sm_80", 108, 1),
        ("h200", "sm_90a", 132, 1),
        ("sm_86", "sm_80", 82, 1),
        ("gfx942,units=38,chiplets=1", "gfx942", 38, 1),
    ],
)
def test_names(name, arch, units, chiplets):
    found = find_hardware(name)
    assert (found.arch, found.units, found.chiplets) == (arch, units, chiplets)


@pytest.mark.parametrize("name", [*HARDWARE, *PRODUCTS, "mi300x,units=38,chiplets=1", "gfx1102,units=3"])
def test_a_record_comes_back_from_irees_attribute(name):
    """For a product that IREE knows, this compares our table with IREE's."""
    record = find_hardware(name)
    found = read(target_attribute(record))
    assert found == record == find_hardware(found.name) == pickle.loads(pickle.dumps(found))
    assert hash(found) == hash(record)
    assert record.subgroup_size in found.subgroup_sizes
    synchronous = (each for each in record.intrinsics if not each.is_async)  # IREE has no name for wgmma.
    unlisted = {each.lhs_type for each in synchronous if each not in found.iree_intrinsics}
    assert unlisted == ({"bf16"} if record.arch in ("gfx908", "gfx90a") else set())


def test_a_device_refines_the_record():
    assert for_device("gfx942") is HARDWARE["gfx942"]
    assert for_device("gfx942", units=80, chiplets=4, shared_bytes_per_workgroup=65536).name == "mi308x"
    hopper = for_device("sm_80", units=132, shared_bytes_per_workgroup=232448, shared_bytes_per_unit=233472)
    assert hopper is HARDWARE["sm_80"]
    partition = for_device("gfx942", units=38, chiplets=1)
    assert (partition.name, partition.cache_bytes) == ("gfx942,units=38,chiplets=1", 4 << 20)
    ada = for_device("sm_80", units=76, shared_bytes_per_workgroup=101376, shared_bytes_per_unit=102400)
    assert (ada.shared_bytes_per_workgroup, ada.shared_bytes_per_unit) == (101376, 102400)
    assert find_hardware(ada.name) == ada != HARDWARE["sm_80"]


def test_a_count_of_units_alone_changes_no_workgroups_shared_memory():
    assert find_hardware("sm_80,units=128").shared_bytes_per_workgroup == 166912
    assert find_hardware("l4,units=108").shared_bytes_per_workgroup == 101376
    assert find_hardware("l4,units=128") == PRODUCTS["rtx4090"]


def test_an_h200_is_an_h100_with_faster_memory():
    h100, h200 = PRODUCTS["h100"], PRODUCTS["h200"]
    assert h100 == HARDWARE["sm_90a"] == replace(h200, memory_gb_per_s=h100.memory_gb_per_s)
    assert h200.memory_gb_per_s > h100.memory_gb_per_s


def test_a_written_attribute_refines_the_record():
    found = read(written(shared=32768, chip=', chip = <wgp_count = 38, sku = "mi300x">'))
    assert (found.units, found.shared_bytes_per_workgroup, found.max_threads) == (38, 32768, 512)
    assert [each.name for each in found.iree_intrinsics] == ["MFMA_F32_32x32x8_F16", "VMFMA_F32_32x32x16_F16"]
    assert read(written(chip=", chip = <wgp_count = 80>")) == PRODUCTS["mi308x"]
    for sku in ("mi999", "rx7600"):
        assert read(written(chip=f', chip = <wgp_count = 304, sku = "{sku}">')) == HARDWARE["gfx942"]


@pytest.mark.parametrize("text", [written("gfx1250"), written(backend='"vulkan-spirv", "vulkan-spirv-fb"')])
def test_a_gpu_with_no_record_has_its_limits(text):
    found = read(text)
    assert not isinstance(found, Hardware)
    assert (found.max_workgroup_sizes, found.subgroup_sizes) == ((512, 512, 64), (64,))


def test_a_cpu_is_no_target():
    cpu = '#hal.executable.target<"llvm-cpu", "elf", {note = "a > b", map = affine_map<(d0) -> (d0)>}>'
    assert target_of(ir.Module.parse(f"module attributes {{hal.executable.target = {cpu}}} {{}}")) is None
    device = ir.Attribute.parse(f'#hal.device.target<"hip", [{cpu}, {written()}]> : !hal.device')
    assert device_targets(device) == [None, HARDWARE["gfx942"]]


@pytest.mark.parametrize(
    "name",
    [
        "gfx1030",
        "gfx1152",
        "gfx1250",
        "gfx906",
        "gfx90c",
        "gfx940",
        "sm_75",
        "sm_100",
        "rx6800",
        "rx6800xt",
        "w6800",
        "7800",
        "860m",
        "680m",
        "mi50",
        "mi200",
        "v100",
        "b200",
        "a30",
        "100",
    ],
)
def test_no_hint_names_another_architecture(name):
    with pytest.raises(OptionError, match=f"unknown target '{name}': the architectures are"):
        CompileOptions(target=name)


@pytest.mark.parametrize(
    ("name", "hint"), [("gxf942", "gfx942"), ("7800xt", "rx7800xt"), ("mi308", "mi308x"), ("sm_90", "sm_90a")]
)
def test_a_misspelling_gets_a_hint(name, hint):
    with pytest.raises(OptionError, match=rf"did you mean {hint}\?"):
        CompileOptions(target=name)


@pytest.mark.parametrize("setting", ["units=0", "units=x", "cus=3", "", "units=9999999999"])
def test_a_wrong_setting(setting):
    with pytest.raises(OptionError, match="write KEY=N"):
        CompileOptions(target=f"gfx942,{setting}")


@pytest.mark.parametrize(
    ("pasted", "name"),
    [
        ("AMD Radeon(TM) 780M", "780m"),
        ("Radeon™ RX 7700S", "rx7700s"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("AMD Radeon PRO W7900 Dual Slot", "w7900"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 NVL", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA A100-PCIE-40GB", "a100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA L40S", "l40s"),
    ],
)
def test_names_as_drivers_print_them(pasted, name):
    assert find_hardware(pasted).name == name


def test_a_workgroup_never_gets_more_shared_memory_than_it_can_have():
    with pytest.raises(OptionError, match="lower shared_bytes_per_workgroup to 65536"):
        CompileOptions(target="gfx1100,shared_bytes_per_workgroup=131072")
    assert read(written(shared=131072)).shared_bytes_per_workgroup == 65536
    assert find_hardware("gfx942,shared_bytes_per_unit=32768").shared_bytes_per_workgroup == 32768


def test_irees_other_flags_reach_a_gpu_that_it_has_no_name_for():
    flags = ["--iree-hal-target-device=second=hip[1]", "--iree-rocm-waves-per-eu=3", "--compile-to=flow"]
    text = compile_file(SAMPLES / "tutorial_matmul.mlir", target="w7500", iree_flags=flags).decode()
    for expected in ('arch = "gfx1102"', "wgp_count = 14", "waves_per_eu = 3", "@second", "ordinal = 1"):
        assert expected in text
    assert "gfx1101" not in text


def test_an_alias_never_gets_the_relatives_code():
    aliased = 'module attributes {hal.device.targets = [#hal.device.alias<"hip"> : !hal.device]} {}'
    with pytest.raises(LayoutError, match="target not set"):
        compile_string(aliased, target="gfx1102")


def test_a_product_is_planned_for_its_own_size(tmp_path):
    """With the product's name, IREE's own flag, or only the attribute in the IR."""
    source, until = SAMPLES / "sdxl_attention.mlir", "--compile-to=executable-configurations"

    def planned(path, *flags, target=None):
        compile_file(path, target=target, iree_flags=[until, *flags], emit_plan=tmp_path / "plan.json")
        return json.loads((tmp_path / "plan.json").read_text())

    small = planned(source, target="mi308x")
    assert small != planned(source, target="gfx942")
    assert small == planned(source, "--iree-hal-target-device=hip", "--iree-rocm-target=mi308x")
    sources = tmp_path / "sources.mlir"
    sources.write_bytes(compile_file(source, target="mi308x", iree_flags=["--compile-to=executable-sources"]))
    assert small == planned(sources, "--compile-from=executable-sources")


@pytest.mark.parametrize(
    ("written_for", "used_on", "version"), [("gfx942", "mi308x", 1), ("mi308x", "mi300x", 2)]
)
@pytest.mark.search
def test_a_decodes_plan_file_opens_on_every_product(tmp_path, written_for, used_on, version):
    """The count of units decides the split of the keys, and that is in the kernel's name."""
    source, flags = Attention(1, 4096, 64, heads=128).mlir(), ["--compile-to=executable-configurations"]
    given, used = tmp_path / "given.json", tmp_path / "used.json"

    def names(target, path, **options):
        compile_string(source, target=target, iree_flags=flags, emit_plan=path, **options)
        return [kernel["name"] for kernel in json.loads(path.read_text())["kernels"]]

    wanted = names(written_for, given)
    given.write_text(json.dumps(json.loads(given.read_text()) | {"version": version}))
    assert names(used_on, used) != wanted
    assert names(used_on, used, plan=given) == wanted
    assert names(used_on, tmp_path / "again.json", plan=used) == wanted


def test_the_docs_list_every_product():
    page = (SAMPLES.parent / "docs" / "gpus.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (`.*) \|$", page, re.MULTILINE)
    listed = {name: (arch, int(n)) for arch, row in rows for name, n in re.findall(r"`(\S+)` (\d+)", row)}
    assert listed == {name: (record.arch, record.units) for name, record in PRODUCTS.items()}

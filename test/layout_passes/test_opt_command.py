import codecs

from layout_passes.dialect.launch import Launch

TILE = """// Größe: 16x16
func.func @f(%a: tensor<16x16xf16>, %c: tensor<16x16xf32>) -> tensor<16x16xf32>
    attributes {translation_info = LAUNCH} {
  %0 = linalg.matmul {lowering_config = #iree_gpu.lowering_config<{
      mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, subgroup_basis = [[1, 1, 1], [0, 1, 2]]}>}
      ins(%a, %a : tensor<16x16xf16>, tensor<16x16xf16>) outs(%c : tensor<16x16xf32>) -> tensor<16x16xf32>
  return %0 : tensor<16x16xf32>
}
""".replace("LAUNCH", str(Launch((64, 1, 1), 64)))


def test_a_file_saved_on_windows_gives_the_same_ir(command, tmp_path):
    path = tmp_path / "my tile.mlir"
    path.write_bytes(codecs.BOM_UTF8 + TILE.replace("\n", "\r\n").encode())
    plain = command("layout-opt", "--anchor-layouts", stdin=TILE).stdout
    assert plain.count("to_layout") == 4
    assert command("layout-opt", "-anchor-layouts", path).stdout == plain


def test_a_refusal_leaves_the_output_as_it_was(command, tmp_path):
    output = tmp_path / "out.mlir"
    output.write_text("earlier")
    result = command("layout-opt", "--verify-layouts", "-o", output, stdin=TILE)
    assert (result.returncode, output.read_text()) == (1, "earlier")
    assert result.stderr.startswith("<stdin>:4:8: error: this linalg.matmul has no layout")


def test_bad_usage_exits_with_2(command):
    result = command("layout-opt", "--anchor-layouts=fast=1", stdin=TILE)
    assert result.returncode == 2
    assert "anchor-layouts has no option 'fast'" in result.stderr


def test_verify_diagnostics_fails_on_a_missing_and_an_unexpected_one(command):
    text = "// expected-error {{never}}\n" + TILE
    result = command("layout-opt", "--verify-layouts", "--verify-diagnostics", stdin=text)
    assert result.returncode == 1
    assert "<stdin>:5:8: error: unexpected error: this linalg.matmul has no layout" in result.stderr
    assert '<stdin>:1:4: error: expected error "never" was not produced' in result.stderr


def test_a_crash_in_irees_pass_is_an_error(command):
    text = TILE.replace("subgroup_basis", "promote_operands = [100000000], subgroup_basis")
    result = command(
        "layout-opt", "--pass-pipeline=func.func(iree-llvmgpu-configure-tensor-layouts)", stdin=text
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "layout-opt: error: IREE died" in result.stderr

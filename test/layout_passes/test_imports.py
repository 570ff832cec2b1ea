from support.paths import ROOT


def test_imports_keep_to_the_contracts_in_pyproject(command):
    result = command("lint-imports", "--no-cache", cwd=ROOT)
    assert result.returncode == 0, result.stdout
    assert "0 broken" in result.stdout and " 0 kept" not in result.stdout

"""Importing, choosing a backend, building with no compiler, and the self-check."""

import shutil
import sys
import zipfile

import pytest

import pyutils
from pyutils.__main__ import main
from pyutils.ops import native
from support.processes import ROOT, output_of, run_python

USE_EVERY_KERNEL = """
import warnings, torch, pyutils
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    pyutils.ema_update_([torch.zeros(1)], [torch.ones(1)], 0.5)
    pyutils.collate_fn([torch.ones(1), torch.ones(2)])
    loss = pyutils.LabelSmoothingCrossEntropy()(torch.tensor([[1.0, 2, 3]]), torch.tensor([2]))
print(round(loss.item(), 5), *(warning.message for warning in caught), sep="\\n")
"""


def test_import_is_light():
    # A FLOP counter copies the formulas when it is made, so ours must be registered at import.
    script = """
import sys, torch, torch.utils.flop_counter
before = set(sys.modules)
import pyutils
assert not torch.cuda.is_initialized()
print(*{name for name in set(sys.modules) - before if not name.startswith("pyutils")})
"""
    added = output_of("-c", script).split()
    assert [name for name in added if name.split(".")[0] not in sys.stdlib_module_names] == []


@pytest.mark.parametrize("variable", ["PYUTILS_BACKEND", "PYUTILS_CPU_ISA"])
def test_an_unknown_setting_is_named(variable):
    result = run_python("-c", "import pyutils", **{variable: "fast"})
    assert f"ValueError: {variable} must be one of" in result.stderr


def test_the_python_backend_loads_nothing_and_is_silent():
    script = USE_EVERY_KERNEL + "import sys; assert 'pyutils._C' not in sys.modules"
    assert output_of("-c", script, PYUTILS_BACKEND="python") == "0.50761\n"


def test_self_check_at_a_lowered_instruction_set():
    report = output_of("-m", "pyutils", PYUTILS_BACKEND="native", PYUTILS_CPU_ISA="baseline")
    assert "instruction set: baseline" in report and "compiled kernels" in report
    assert "shortcuts: direct calls on" in report and "this torch lacks: none" in report
    assert report.split().count("ok") >= 5 * 4


@pytest.mark.parametrize(
    ("factor", "dtype"), [(1.001, "float32"), (1.1, "bfloat16"), (float("nan"), "float16")]
)
def test_self_check_fails_on_a_wrong_number(monkeypatch, capsys, factor, dtype):
    right = pyutils.cross_entropy
    monkeypatch.setattr("pyutils.cross_entropy", lambda *a, **k: right(*a, **k) * factor)
    assert main() == 1
    report = capsys.readouterr().out
    assert f"cross_entropy disagrees with torch in torch.{dtype}" in report
    assert "ema disagrees" not in report


def test_a_library_that_does_not_load_is_explained(tmp_path):
    shutil.copytree(native._PACKAGE, tmp_path / "pyutils", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "pyutils/_C.so").write_text("damaged")
    lines = output_of("-c", USE_EVERY_KERNEL, cwd=tmp_path, PYUTILS_BACKEND="auto").splitlines()
    assert len(lines) == 2 and "failed to load" in lines[1] and "_C.so" in lines[1]


@pytest.fixture
def sources(tmp_path):
    left_out = shutil.ignore_patterns(".*", "build", "*.so", "_build.json", "*.egg-info", "tests")
    return shutil.copytree(ROOT, tmp_path / "sources", ignore=left_out)


BUILD_WHEEL = ("-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check")


def modules_under(folder):
    return {path.relative_to(folder) for path in folder.glob("pyutils/**/*.py")}


def test_with_no_compiler_it_installs_and_warns_once(sources, tmp_path):
    # The checkout's dist/ may hold an earlier wheel, with kernels.
    wheels, site = tmp_path / "wheels", tmp_path / "site"
    command = (*BUILD_WHEEL, "--outdir", str(wheels))
    output_of(*command, cwd=sources, CXX="no-such-compiler", PYUTILS_CUDA="auto")
    with zipfile.ZipFile(next(wheels.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    # An editable install would supply any module that the wheel lacks.
    assert modules_under(site) == modules_under(ROOT)
    loss, warning = output_of("-c", USE_EVERY_KERNEL, cwd=site, PYUTILS_BACKEND="auto").splitlines()
    assert loss == "0.50761" and "no C++ compiler" in warning and "reinstall" in warning
    strict = run_python("-c", USE_EVERY_KERNEL, cwd=site, PYUTILS_BACKEND="native")
    assert "RuntimeError" in strict.stderr and "no C++ compiler" in strict.stderr


def test_a_compile_error_fails_the_install(sources):
    for path in sources.glob("csrc/**/*.cpp"):
        path.write_text("#error planted\n")
    result = run_python(*BUILD_WHEEL, cwd=sources, PYUTILS_CUDA="off")
    assert result.returncode != 0 and "#error planted" in result.stdout + result.stderr

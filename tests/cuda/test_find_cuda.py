"""The build's decision, against a script that answers as nvcc does."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cuda.toolkit import find_cuda

CUDA_13 = "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 sm_121"
CUDA_12 = "sm_50 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90"


@pytest.fixture(autouse=True)
def _bare_machine(monkeypatch, tmp_path):
    names = "PYUTILS_CUDA TORCH_CUDA_ARCH_LIST CUDACXX CUDA_HOME CUDA_PATH CUDAHOSTCXX CXX"
    for name in names.split():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "on_path/bin"))
    monkeypatch.setattr(find_cuda, "sys", SimpleNamespace(path=[str(tmp_path / "site")]))
    monkeypatch.setattr(find_cuda, "USUAL_TOOLKIT", tmp_path / "usual")


@pytest.fixture
def install(tmp_path):
    def write_nvcc(folder="on_path", release="13.0", codes=CUDA_13, compiling="exit 0"):
        nvcc = tmp_path / folder / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(
            '#!/bin/sh\ncase "$1" in\n'
            f'--version) echo "Cuda compilation tools, release {release}, V{release}.88";;\n'
            f"--list-gpu-code) echo {codes};;\n"
            f"*) {compiling};;\nesac\n"
        )
        nvcc.chmod(0o755)
        return str(nvcc)

    return write_nvcc


def configure(cuda="13.0"):
    return find_cuda.configure_cuda(SimpleNamespace(version="2.11.0", cuda=cuda))


@pytest.fixture
def refusal(monkeypatch):
    """The reason that ``auto`` records, after seeing that ``on`` stops with the same one."""

    def reason(cuda="13.0"):
        settings, problem = configure(cuda)
        assert settings == {"PYUTILS_CUDA": "OFF"}
        monkeypatch.setenv("PYUTILS_CUDA", "on")
        with pytest.raises(SystemExit) as stop:
            configure(cuda)
        assert problem.endswith(str(stop.value).removeprefix("PYUTILS_CUDA=on, but "))
        return problem

    return reason


@pytest.mark.parametrize(
    ("release", "codes", "torch_cuda", "expected"),
    [
        ("13.0", CUDA_13, "13.2", "7.5 8.0 8.6 9.0 10.0 12.0+PTX"),
        ("12.4", CUDA_12, "12.6", "7.0 7.5 8.0 8.6 9.0+PTX"),
    ],
)
def test_default_architectures_suit_the_toolkit(install, release, codes, torch_cuda, expected):
    install(release=release, codes=codes)
    settings, problem = configure(torch_cuda)
    assert (settings["PYUTILS_CUDA"], problem) == ("ON", None)
    assert settings["PYUTILS_CUDA_ARCHITECTURES"] == expected


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("9.0", ["sm_90"]),
        (" 8.0;9.0a 8.0,", ["sm_80", "sm_90a"]),
        ("12.0+PTX", ["sm_120", "compute_120"]),
        ("Ampere", ["sm_80", "sm_86", "compute_86"]),
    ],
)
def test_listed_architectures(install, monkeypatch, listed, codes):
    install()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    expected = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in codes]
    assert configure()[0]["PYUTILS_GENCODE"].split(";") == expected


@pytest.mark.parametrize("listed", ["5.0", "10.0", "sm_90", "90"])
def test_an_architecture_that_cannot_be_built(install, monkeypatch, refusal, listed):
    install(release="12.4", codes=CUDA_12)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"8.0 {listed}")
    problem = refusal("12.6")
    assert f"named {listed}," in problem
    assert problem.endswith("only for 7.0 7.5 8.0 8.6 8.9 9.0")


def test_the_more_explicit_toolkit_wins(install, monkeypatch):
    for folder in ["usual", "on_path", "CUDA_PATH", "CUDA_HOME", "CUDACXX"]:
        nvcc = install(folder)
        if folder.isupper():
            monkeypatch.setenv(folder, nvcc if folder == "CUDACXX" else str(Path(nvcc).parents[1]))
        assert configure()[0]["CMAKE_CUDA_COMPILER"] == nvcc


def test_the_host_compiler_is_passed_on(install, monkeypatch):
    install(compiling='case "$*" in *-ccbin=/bin/sh*) ;; *) exit 1;; esac')
    monkeypatch.setenv("CXX", "/bin/sh")
    assert configure()[0]["CMAKE_CUDA_HOST_COMPILER"] == "/bin/sh"


def test_no_toolkit(refusal):
    assert "there was no nvcc on PATH" in refusal()


def test_a_named_toolkit_is_not_replaced_by_another(install, monkeypatch, refusal, tmp_path):
    install()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert f"CUDA_HOME was {tmp_path}, where there was no nvcc" in refusal()


@pytest.mark.parametrize(
    ("release", "torch_cuda", "reason"),
    [
        ("13.0", None, "torch 2.11.0 had no CUDA support"),
        ("12.8", "13.0", "from CUDA 12.8 and torch was built for CUDA 13.0"),
        ("12.0", "12.6", "from CUDA 12.0, and the kernels need 12.1"),
        ("unknown", "13.0", "did not name its release"),
    ],
)
def test_a_toolkit_that_does_not_suit(install, refusal, release, torch_cuda, reason):
    install(release=release)
    assert reason in refusal(torch_cuda)


def test_a_toolkit_that_refuses_the_host_compiler(install, refusal):
    install(compiling="echo In file >&2; echo 'error: unsupported GNU version' >&2; exit 1")
    assert refusal().endswith("failed: error: unsupported GNU version")


def test_off_and_unknown_modes(install, monkeypatch):
    install()
    monkeypatch.setenv("PYUTILS_CUDA", "off")
    assert configure() == ({"PYUTILS_CUDA": "OFF"}, "it was installed with PYUTILS_CUDA=off")
    monkeypatch.setenv("PYUTILS_CUDA", "1")
    with pytest.raises(SystemExit, match="must be one of auto, on, off, got '1'"):
        configure()


WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"


@pytest.mark.parametrize(
    ("mode", "has_gpu", "torch_cuda", "system", "expected"),
    [
        ("", True, "13.0", None, [f"{WHEELS}==13.0.*"]),
        ("on", False, "13.2", "12.8", [f"{WHEELS}==13.2.*"]),
        ("on", False, "to be fetched", None, [WHEELS]),
        ("", False, "13.0", None, []),
        ("off", True, "13.0", None, []),
        ("", True, "13.2", "13.0", []),
        ("", True, "12.8", None, []),
        ("", True, None, None, []),
    ],
)
def test_only_a_gpu_build_with_no_nvcc_fetches_one(
    install, monkeypatch, tmp_path, mode, has_gpu, torch_cuda, system, expected
):
    monkeypatch.setenv("PYUTILS_CUDA", mode)
    if system:
        install(release=system)
    if has_gpu:
        program = tmp_path / "on_path/bin/nvidia-smi"
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
        program.chmod(0o755)
    torch = None if torch_cuda == "to be fetched" else SimpleNamespace(cuda=torch_cuda)
    assert find_cuda.nvcc_requirements(torch) == expected


@pytest.mark.parametrize("system", [None, "12.8", "13.0"])
def test_the_wheels_nvcc_serves_where_the_systems_does_not(install, tmp_path, system):
    from_wheel = install("site/nvidia/cu13")
    (libraries := tmp_path / "site/nvidia/cu13/lib").mkdir()
    (libraries / "libcudadevrt.a").touch()
    from_system = system and install(release=system)
    settings, _ = configure()
    assert settings["CMAKE_CUDA_COMPILER"] == (from_system if system == "13.0" else from_wheel)
    assert settings.get("CMAKE_CUDA_FLAGS") == (None if system == "13.0" else f"-L{libraries}")


@pytest.mark.parametrize(
    ("torch_cuda", "advice"), [("13.0", f"'{WHEELS}==13.0.*'"), ("12.8", "the CUDA Toolkit 12.8")]
)
def test_with_no_nvcc_it_says_what_to_install(refusal, torch_cuda, advice):
    assert advice in refusal(torch_cuda)

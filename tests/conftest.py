import os
import re
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from pyutils.ops import native

# The same examples on every run. No fixture here holds state that one example could spoil.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# A machine with a GPU need not have these.
OPTIONAL_PACKAGES = (
    *("accelerate", "lightning", "lmdb", "matplotlib", "peft", "safetensors", "sklearn"),
    *("tensorboard", "timm", "torchdata", "torchvision", "tqdm", "transformers"),
    *("datasets", "diffusers", "expecttest", "sentencepiece", "torch_ema", "trl"),
)


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="run only this device's tests")
    parser.addoption("--huge", action="store_true", help="also run tests that need over 10 GB")
    parser.addoption("--arm", action="store_true", help="also run tests that need qemu")
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption(
        "--rehearse-cuda", action="store_true", help="run on the CPU the tests that a GPU would get"
    )
    parser.addoption("--without-optional-packages", action="store_true", help="block their import")


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs over 10 GB of memory; run with --huge")
    config.addinivalue_line("markers", "arm: needs a cross compiler and qemu; run with --arm")
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "slow: takes seconds, or starts a framework or a launcher")
    config.addinivalue_line("markers", "xdist_group: known even where pytest-xdist is missing")
    config.addinivalue_line("markers", "fallback: runs on plain torch, not on the kernels")
    config.addinivalue_line("markers", "lower_isa: runs on a slower build of the CPU kernels")
    config.addinivalue_line("markers", "compiles: runs a compiler, torch's or C++'s")
    if config.getoption("--without-optional-packages"):
        sys.modules.update(dict.fromkeys(OPTIONAL_PACKAGES))
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Idle OpenMP threads spin, so workers that share cores keep them few. Two still split work.
        torch.set_num_threads(2)


def lacks_optional_package(report):
    pattern = r"(No module named|could not import|import of) '?(\w+)"
    return any(name in OPTIONAL_PACKAGES for _, name in re.findall(pattern, str(report.longrepr)))


def may_lack_packages(config):
    return config.getoption("--device") == "cuda" or config.getoption("--without-optional-packages")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and may_lack_packages(collector.config) and lacks_optional_package(report):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 1, "needs an optional package")
    return report


def pytest_generate_tests(metafunc):
    """``device`` is each device. ``backend`` is plain torch, and each kernel build for it."""
    names = metafunc.fixturenames
    if "backend" in names or "native_backend" in names:
        isas = native._C.supported_cpu_isas() if native.cpu_problem is None else ["baseline"]
        pairs = [("cpu", isa) for isa in isas] + [("cuda", "native")] * ("cuda" in DEVICES)
        if "backend" in names:
            pairs += [(device, "python") for device in DEVICES]
        if "device" in names:
            metafunc.parametrize(("device", "_kernels"), pairs)
        else:
            metafunc.parametrize("_kernels", [name for device, name in pairs if device == "cpu"])
    elif "device" in names:
        metafunc.parametrize("device", DEVICES)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    def parameters(item):
        return item.callspec.params if hasattr(item, "callspec") else {}

    def wanted(item):
        params = parameters(item)
        device = "cuda" if item.get_closest_marker("cuda") else params.get("device", "cpu")
        if any(item.get_closest_marker(m) and not config.getoption(m) for m in ("huge", "arm")):
            return False
        # A GPU has one build of the kernels, so one instruction set stands in for it.
        stands_in = "device" in params and not item.get_closest_marker("lower_isa")
        if config.getoption("--rehearse-cuda") and not stands_in:
            return False
        return device in DEVICES and config.getoption("--device") in (None, device)

    for item in items:
        kernels = parameters(item).get("_kernels")
        if kernels == "python":
            item.add_marker("fallback")
        if kernels in native.CPU_ISAS and not native.cpu_problem and kernels != native._C.cpu_isa():
            item.add_marker("lower_isa")
        if "compiling_backend" in item.fixturenames:
            item.add_marker("compiles")
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and may_lack_packages(item.config) and lacks_optional_package(report):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 1, "needs an optional package")
    elif (
        report.skipped
        and item.config.getoption("--no-skips")
        and not lacks_optional_package(report)
    ):
        report.outcome = "failed"
        report.longrepr = f"skipped, which --no-skips forbids: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    """It keeps the first Accelerator's device and precision for the life of the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def _selected_kernels(_kernels, monkeypatch):
    if _kernels == "python":
        monkeypatch.setattr(native, "backend", "python")
        yield _kernels
        return
    assert native.cpu_problem is None, f"the compiled kernels are missing: {native.cpu_problem}"
    monkeypatch.setattr(native, "backend", "native")
    monkeypatch.setattr(native, "_verdicts", {})
    previous = native._C.cpu_isa()
    if _kernels != "native":
        native._C.set_cpu_isa(_kernels)
    yield _kernels
    native._C.set_cpu_isa(previous)


@pytest.fixture
def backend(_selected_kernels):
    """Runs the test on plain torch and on every build of the kernels; gives the name."""
    return _selected_kernels


@pytest.fixture
def native_backend(_selected_kernels):
    """Like ``backend``, without plain torch."""
    return _selected_kernels


@pytest.fixture(params=["native", "python"])
def compiling_backend(request, monkeypatch):
    """Both backends, for a test that uses ``torch.compile``, whose caches remember the choice."""
    monkeypatch.setattr(native, "backend", request.param)
    monkeypatch.setattr(native, "_verdicts", {})
    torch.compiler.reset()
    return request.param


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, and an empty working directory beside it."""
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)

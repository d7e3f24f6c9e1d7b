import pytest

from tests.cuda.emulator import SANITIZERS, Emulator
from tests.cuda.toolkit import Toolkit, find_cuda, give_up


@pytest.fixture(scope="session")
def toolkit():
    try:
        return Toolkit(find_cuda.find_nvcc())
    except find_cuda.CudaUnavailable as problem:
        give_up(f"the CUDA checks need nvcc: {problem}")


@pytest.fixture(scope="session")
def build_emulator(toolkit, tmp_path_factory):
    built = {}

    def build(sanitizer):
        if sanitizer not in built:
            built[sanitizer] = Emulator(toolkit, sanitizer, tmp_path_factory.mktemp(sanitizer))
        return built[sanitizer]

    return build


# Each group goes to one xdist worker, so each program is built once.
@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SANITIZERS]
)
def emulator(request, build_emulator):
    return build_emulator(request.param)

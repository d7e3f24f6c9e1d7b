import sys

import pytest


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    """It keeps the first Accelerator's device and precision for the life of the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()

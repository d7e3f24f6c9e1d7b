"""setuptools' build backend, asking for torch and nvcc only where they are needed."""

from typing import Any

from find_cuda import nvcc_requirements
from find_torch import REQUIREMENT, find_torch
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    torch = find_torch()
    return ([] if torch else [REQUIREMENT]) + nvcc_requirements(torch)


get_requires_for_build_editable = get_requires_for_build_wheel

"""Refuses a framework that is missing or too old, before its names are imported."""

import importlib
import re


def require(package: str, oldest: tuple[int, int], extra: str) -> None:
    needed = f"pyutils.integrations.{extra} needs {package} {oldest[0]}.{oldest[1]} or later"
    try:
        version = importlib.import_module(package).__version__
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        advice = f'pip install "torch-pyutils[{extra}]"'
        raise ModuleNotFoundError(f"{needed}: {advice}", name=package) from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise ImportError(f"{needed}, but {version} is installed", name=package)

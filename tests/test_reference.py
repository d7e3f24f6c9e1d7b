"""The public docstrings: their parts, their examples, and the page that is made of them."""

import doctest
import inspect
import os
import re

import pytest
import torch

import pyutils
from support.ranks import run_ranks
from tests.cuda.toolkit import import_tool

reference = import_tool("reference")
PUBLIC = reference.public_objects()


def test_the_page_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run `make reference`"


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_its_parts(name):
    value = PUBLIC[name]
    text = inspect.cleandoc(value.__doc__)
    arguments = "".join(re.findall(r"^Args:\n((?: .*\n?)*)", text, re.M))
    named = [p.name for p in reference.parameters(value)]
    assert [p for p in named if not re.search(rf"\b{p}\b", arguments)] == []
    if inspect.isfunction(value) and inspect.signature(value).return_annotation not in (
        None,
        "None",
    ):
        assert re.search(r"^(Returns|Yields):", text, re.M)
    assert "Example:\n    >>> " in text


def run_examples(folder):
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for name, value in PUBLIC.items():
        (folder / name).mkdir()
        os.chdir(folder / name)
        text = "\n\n".join(part.__doc__ for _, part in [(name, value), *reference.members(value)])
        namespace = {"torch": torch, "nn": torch.nn, "pyutils": pyutils}
        test = doctest.DocTestParser().get_doctest(text, namespace, name, None, 0)
        if not runner.run(test, out=report.append).attempted:
            report.append(f"{name} has no example that runs\n")
    return "".join(report)


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    (report,) = run_ranks(run_examples, tmp_path, world_size=1, start_group=False, timeout=180)
    assert not report, report

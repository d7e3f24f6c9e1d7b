"""Runs every ``python`` block in the docs, and checks their links."""

import os
import re
import sys
import types

import pytest

from tests.processes import ROOT
from tests.ranks import run_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_samples(page, folder):
    os.chdir(folder)
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    # A real module, so that classes defined by a sample can be pickled.
    module = sys.modules["sample"] = types.ModuleType("sample")
    for number, code in enumerate(samples(page), 1):
        exec(compile(code, f"{page.name}, sample {number}", "exec"), vars(module))
    return number


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    ran = run_ranks(run_samples, page, tmp_path, world_size=1, start_group=False)
    assert ran == [page.read_text(encoding="utf-8").count("```python")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []

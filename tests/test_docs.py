"""Runs every ``python`` block in the docs, and checks their links."""

import os
import re
import sys
import types

import pytest

from support.processes import ROOT
from support.ranks import run_ranks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("d*/*.md"))]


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


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    ran = run_ranks(run_samples, page, tmp_path, world_size=1, start_group=False)
    assert ran == [page.read_text(encoding="utf-8").count("```python")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_nothing_advises_installing_an_unregistered_name():
    for path in [*PAGES, *ROOT.glob("pyutils/**/*.py"), *ROOT.glob("examples/*.py")]:
        assert not re.search(r"install .?torch-pyutils", path.read_text(encoding="utf-8")), path

"""Every test is collected, and tests and benchmarks share code only through helper modules."""

import ast
import re

from support.processes import ROOT, output_of

LIST_MODULES = """
import pytest

class Unimported(pytest.File):
    def collect(self):
        return []

class Lister:
    def pytest_pycollect_makemodule(self, module_path, parent):
        print("module", module_path)
        return Unimported.from_parent(parent, path=module_path)

pytest.main(["--collect-only", "-qs", "--noconftest"], plugins=[Lister()])
"""


def sources(folder):
    return {path: path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("*.py")}


def test_no_file_with_tests_is_left_out():
    collected = re.findall(r"^module (.*)", output_of("-c", LIST_MODULES), re.M)
    pattern = re.compile(r"^(def test|class Test|Test\w+ =)", re.M)
    with_tests = [str(path) for path, text in sources("tests").items() if pattern.search(text)]
    assert sorted(collected) == sorted(with_tests)


def imports(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_tests_and_benchmarks_import_only_helpers():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for folder, other in [("tests", "benchmarks"), ("benchmarks", "tests")]
        for path, text in sources(folder).items()
        for name in imports(text)
        if re.match(rf"{other}\.|{folder}\.(.*\.)?test_", name)
    ]
    assert wrong == []

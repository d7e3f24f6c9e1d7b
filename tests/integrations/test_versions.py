import importlib
import sys
import types

import pytest

from support.processes import output_of

FRAMEWORKS = [("hf", "transformers", "4.40.2"), ("lightning", "lightning", "2.0.0rc1")]


def import_afresh(name, monkeypatch):
    monkeypatch.delitem(sys.modules, f"pyutils.integrations.{name}", raising=False)
    importlib.import_module(f"pyutils.integrations.{name}")


def test_pyutils_imports_no_framework():
    code = "import sys, pyutils, pyutils.integrations; print(*sys.modules)"
    loaded = set(output_of("-c", code).split())
    assert "torch" in loaded
    assert not loaded & {"transformers", "accelerate", "lightning", "peft"}


@pytest.mark.parametrize(("name", "package", "version"), FRAMEWORKS)
def test_an_old_version_is_named(name, package, version, monkeypatch):
    monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(__version__=version))
    with pytest.raises(ImportError, match=rf"needs {package} \S+ or later, but {version} is"):
        import_afresh(name, monkeypatch)


@pytest.mark.parametrize(("name", "package", "version"), FRAMEWORKS)
def test_a_missing_framework_names_the_extra(name, package, version, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=rf"torch-pyutils\[{name}\]"):
        import_afresh(name, monkeypatch)

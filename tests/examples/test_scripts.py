"""Each example gives the same losses with pyutils as without."""

import os
import re

import pytest

from support.processes import run_python
from support.scripts import EXAMPLES, RUN, losses_in

pytestmark = pytest.mark.slow


def run(*arguments):
    result = run_python(*arguments, "--steps", 2)
    if "couldn't connect" in result.stderr and not os.environ.get("CI"):
        pytest.skip("needs the Hugging Face hub")
    assert result.returncode == 0, result.stderr
    losses = losses_in(result.stdout)
    assert len(losses) == 2
    return losses, result.stderr


@pytest.mark.parametrize(
    ("name", "options", "call"),
    [
        ("demo.py", [], "torch cross_entropy"),
        ("finetune.py", ["--batch-size", 2], "Trainer.compute_loss"),
        ("image_classifier.py", [], "ModelEma.update"),
    ],
)
def test_an_unchanged_script(name, options, call):
    assert not re.search("import.* pyutils", (EXAMPLES / name).read_text(encoding="utf-8"))
    expected, _ = run(EXAMPLES / name, *options)
    losses, report = run(*RUN, EXAMPLES / name, *options)
    assert losses == pytest.approx(expected, abs=2e-4)
    assert f"{call}: 2 of 2 calls accelerated" in report


def test_distillation():
    script = EXAMPLES / "distil.py", "--batch-size", 1
    assert run(*script)[0] == pytest.approx(run(*script, "--eager")[0], abs=2e-5)

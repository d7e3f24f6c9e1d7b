import contextlib
import io
import json
import os
import re
from unittest import mock

import pytest
import torch

import pyutils
from tests.ranks import rank_outcomes, run_ranks


def train(output, *options, die_in_epoch=None):
    import image_classifier

    real_save = pyutils.Checkpointer.save

    def save(self, step):
        if step == die_in_epoch:  # The epoch is in the log already, and not in a checkpoint.
            torch.distributed.barrier()
            os._exit(9)
        real_save(self, step)

    with (
        mock.patch.object(pyutils.Checkpointer, "save", save),
        mock.patch("torch.cuda.is_available", lambda: False),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        image_classifier.main(["--output", str(output), "--epochs", "3", *options])
    return printed.getvalue()


def train_and_die(output):
    train(output, die_in_epoch=2)


@pytest.fixture(autouse=True)
def _optional_packages():
    pytest.importorskip("sklearn")
    pytest.importorskip("tqdm")


def test_two_ranks_resume_exactly_and_export_the_average(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    printed, silent = run_ranks(train, whole, timeout=120)
    _, average, fresh = re.findall(r"scores? ([\d.]+)%", printed)
    assert float(average) > 80 and fresh == average and silent == ""

    outcomes = rank_outcomes(train_and_die, broken, timeout=120)
    assert all(isinstance(outcome, ChildProcessError) for outcome in outcomes)
    run_ranks(train, broken, timeout=120)
    log = (broken / "log.jsonl").read_text()
    assert log == (whole / "log.jsonl").read_text()
    assert [json.loads(line)["step"] for line in log.splitlines()] == [1, 2, 3]
    exported = [torch.load(folder / "average.pt") for folder in (whole, broken)]
    torch.testing.assert_close(*exported, rtol=0, atol=0)


def test_one_process_plots_accuracy_against_width(tmp_path):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "widths.png"
    (printed,) = run_ranks(
        train, tmp_path, "--post-hoc", str(picture), world_size=1, start_group=False, timeout=120
    )
    scores = list(map(float, re.findall(r"new statistics ([\d.]+)%", printed)))
    assert len(scores) == 11 and len(set(scores)) > 1 and max(scores) > 80
    assert picture.read_bytes().startswith(b"\x89PNG")

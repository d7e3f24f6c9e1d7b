import re

import language_model
import pytest

from tests.processes import output_of


def test_the_demo_learns_and_both_runs_agree(device):
    report = output_of("examples/language_model.py", "--steps", 20, "--device", device)
    plain, ours = map(float, re.findall(r"EMA model ([\d.]+)", report))
    assert ours == pytest.approx(plain, abs=2e-3)
    assert ours < 7.6  # guessing among the 3000 or more words costs over 8
    assert "The losses agree" in report and "whole step" in report
    plain_share, our_share, sampled_share = map(int, re.findall(r" (\d+)% ", report))
    assert plain_share == our_share < 60 and sampled_share > 85
    assert float(re.search(r"other batches, ([\d.]+)", report)[1]) < 7.6


def test_the_demo_notices_a_wrong_loss(monkeypatch):
    right = language_model.plain_versions.smoothed_loss
    monkeypatch.setattr("plain_versions.smoothed_loss", lambda *a, **k: 1.01 * right(*a, **k))
    monkeypatch.setattr("sys.argv", ["demo", "--steps", "1"])
    with pytest.raises(SystemExit, match="disagree"):
        language_model.main()

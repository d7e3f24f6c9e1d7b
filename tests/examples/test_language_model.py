import re

import language_model
import pytest


@pytest.mark.slow
def test_it_learns_and_resumes_to_the_same_loss(device, tmp_path, monkeypatch, capsys):
    options = ["--epochs", "1", "--device", device, "--checkpoints", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["language_model.py", *options])
    reports = []
    for _ in range(2):  # the second run starts from the last checkpoint, in mid-epoch
        language_model.main()
        reports.append(capsys.readouterr().out)
    whole, resumed = (float(re.search(r"validation loss (\S+)", text)[1]) for text in reports)
    assert whole < 7  # guessing among the 3000 or more words costs over 8
    assert "step" in reports[0] and "step" not in reports[1]
    assert resumed == pytest.approx(whole, abs=0 if device == "cpu" else 0.05)

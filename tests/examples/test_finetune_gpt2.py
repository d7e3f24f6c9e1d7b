import os
import re
from argparse import Namespace

import pytest
from corpus import load_sentences


@pytest.fixture
def script():
    try:
        import finetune_gpt2

        finetune_gpt2.AutoTokenizer.from_pretrained(finetune_gpt2.MODEL)
    except (ImportError, OSError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs transformers and the Hugging Face hub: {error}")
    return finetune_gpt2


@pytest.mark.filterwarnings("error:fuse_loss")
def test_both_runs_print_the_same_losses(script, capsys):
    options = Namespace(model=script.MODEL, steps=2, batch_size=2)
    losses = []
    for fast in (False, True):
        script.finetune(load_sentences(None)[:4], options, fast)
        losses.append([float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)])
    assert len(losses[0]) == 2
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)

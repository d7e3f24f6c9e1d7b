"""A dozen architectures that differ in kind. `make sweep` runs them all."""

import pytest

pytest.importorskip("transformers")

from tests.integrations.sweep import FELL_BACK, FUSED, outcome_of


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("gpt2", id="tied head"),
        pytest.param("phi", id="bias"),
        pytest.param("gemma2", id="softcap"),
        pytest.param("recurrent_gemma", id="softcap through F.tanh"),
        pytest.param("granite", id="divided logits"),
        pytest.param("cohere", id="multiplied logits"),
        pytest.param("mixtral", id="auxiliary loss"),
        pytest.param("mamba", id="cast logits"),
        pytest.param("big_bird", id="head inside another"),
        pytest.param("git", id="sliced logits"),
    ],
)
def test_is_fused_and_right(model_type):
    assert outcome_of(model_type) == (FUSED, "")


@pytest.mark.parametrize(("model_type", "reason"), [("bamba", "logsumexp")])
def test_falls_back_and_is_right(model_type, reason):
    outcome, message = outcome_of(model_type)
    assert outcome == FELL_BACK
    assert reason in message

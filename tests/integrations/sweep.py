"""Compares ``fuse_loss`` with the stock model on every causal architecture of transformers.

    python -m tests.integrations.sweep [MODEL_TYPE ...]

It fails if any model's loss or gradients differ, or if a model runs only without ``fuse_loss``.
"""

import argparse
import collections
import signal
import sys
import warnings
from contextlib import contextmanager

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pyutils.integrations.hf import fuse_loss
from tests.integrations.tiny import assert_same_step, batch, step, tiny_model

FUSED, FELL_BACK, REFUSED, NOT_RUN, WRONG = "fused", "fell back", "refused", "not run", "WRONG"
SECONDS_PER_MODEL = 20


def compare(model, inputs):
    """Return the outcome and its reason. Raise if the model is wrong once it is fused."""
    try:
        step(model, inputs)  # BigBird rebuilds its attention on a first call, drawing numbers
        expected = step(model, inputs)
        assert_same_step(step(model, inputs), expected)  # or there is nothing to compare with
    except Exception as error:
        return NOT_RUN, f"the stock model fails: {error!r}"
    try:
        fuse_loss(model)
    except TypeError as error:
        assert type(model).__name__ in str(error)
        return REFUSED, str(error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = step(model, inputs)
    assert_same_step(actual, expected)
    reasons = [str(warning.message) for warning in caught if "fuse_loss" in str(warning.message)]
    if actual.logits is None and not reasons:
        return FUSED, ""
    (reason,) = reasons
    torch.testing.assert_close(actual.logits, expected.logits)
    return FELL_BACK, reason


def outcome_of(model_type):
    try:
        model = tiny_model(model_type, unusual_scales=True)
    except Exception as error:
        return NOT_RUN, f"no tiny config: {error!r}"
    try:
        images = {"pixel_values": torch.ones(2, 3, 16, 16)} if model_type == "git" else {}
        return compare(model, batch() | images)
    except Exception as error:
        return WRONG, repr(error)


@contextmanager
def time_limit(seconds):
    def expire(*_):
        raise TimeoutError(f"over {seconds} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def main():
    known = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    model_types = parser.parse_args().model_types or known
    if unknown := [name for name in model_types if name not in known]:
        parser.error(f"transformers has no causal model of type {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    counts = collections.Counter()
    for model_type in model_types:
        with time_limit(SECONDS_PER_MODEL):
            outcome, reason = outcome_of(model_type)
        counts[outcome] += 1
        print(f"{model_type:28}{outcome:11}{reason[:220]}", flush=True)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"\ntransformers {transformers.__version__}: {summary}")
    sys.exit(counts[WRONG] > 0)


if __name__ == "__main__":
    main()

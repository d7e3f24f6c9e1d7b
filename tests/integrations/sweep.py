"""Compares ``fuse_loss`` with the stock model on every language model of transformers.

    python -m tests.integrations.sweep [--kind KIND] [MODEL_TYPE ...]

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
from transformers.models.auto import modeling_auto as auto

from pyutils import fuse_loss
from pyutils.loss import _fusion
from tests.integrations.tiny import assert_same_step, batch, step, tiny_model

FUSED, FELL_BACK, REFUSED, NOT_RUN, WRONG = "fused", "fell back", "refused", "not run", "WRONG"
SECONDS_PER_MODEL = 20
KINDS = {
    "causal": (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (auto.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (auto.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech": (auto.AutoModelForSpeechSeq2Seq, auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "image-text": (
        auto.AutoModelForImageTextToText,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}


def possible_inputs(model):
    """Most models with an image or audio tower also take text alone, through the same head."""
    text = batch()
    labels = {"labels": text["labels"]}
    if model.config.model_type != "git":
        yield text
    size = getattr(getattr(model.config, "vision_config", None), "image_size", 16)
    if isinstance(size, int):
        yield text | {"pixel_values": torch.randn(2, 3, size, size)}
    yield labels | {"input_features": torch.randn(2, 16, 32)}
    yield labels | {"input_features": torch.randn(2, 32, 16)}
    yield labels | {"input_values": torch.randn(2, 2000)}


def stock_step(model):
    """Return the first inputs that the model takes, and its step on them."""
    errors = []
    for inputs in possible_inputs(model):
        try:
            step(model, inputs)  # BigBird rebuilds its attention on a first call, drawing numbers
            expected = step(model, inputs)
            assert_same_step(step(model, inputs), expected)  # or there is nothing to compare with
            return inputs, expected
        except Exception as error:
            errors.append(error)
    raise errors[0]


def compare(model):
    """Return the outcome and its reason. Raise if the model is wrong once it is fused."""
    try:
        inputs, expected = stock_step(model)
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


def outcome_of(model_type, kind="causal"):
    try:
        model = tiny_model(model_type, unusual_scales=True, auto=KINDS[kind][0])
    except Exception as error:
        return NOT_RUN, f"no tiny config: {error!r}"
    try:
        return compare(model)
    except Exception as error:
        return WRONG, repr(error)


@contextmanager
def time_limit(seconds):
    def expire(*_):
        raise TimeoutError(f"over {seconds} s of CPU time")

    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--kind", action="append", choices=KINDS, help="default: all")
    options = parser.parse_args()
    cases = [(kind, name) for kind in options.kind or KINDS for name in sorted(KINDS[kind][1])]
    if unknown := set(options.model_types) - {name for _, name in cases}:
        parser.error(f"transformers has no such model of type {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    _fusion.FEWEST_LOGITS = 0  # so that tiny models take the path of real ones

    counts = collections.defaultdict(collections.Counter)
    for kind, model_type in cases:
        if model_type in (options.model_types or [model_type]):
            with time_limit(SECONDS_PER_MODEL):
                outcome, reason = outcome_of(model_type, kind)
            counts[kind][outcome] += 1
            print(f"{kind:11}{model_type:28}{outcome:11}{reason[:220]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for kind, outcomes in counts.items():
        print(f"{kind}: " + ", ".join(f"{n} {outcome}" for outcome, n in outcomes.most_common()))
    sys.exit(any(outcomes[WRONG] for outcomes in counts.values()))


if __name__ == "__main__":
    main()

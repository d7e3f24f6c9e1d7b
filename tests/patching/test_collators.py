"""transformers' collators, beside their patched selves."""

import copy

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from tests.patching.compare import accelerated, assert_same, kernels_run

KINDS = {
    "lists": list,
    "tensors": torch.tensor,
    "int32 arrays": lambda row: np.array(row, np.int32),
}


def make_tokenizer(**options):
    words = {word: number for number, word in enumerate(["?", "mask", "pad", *"abcdefghijklmn"])}
    options = {"pad_token": "pad", "mask_token": "mask"} | options
    model = Tokenizer(WordLevel(words, "?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, **options)


def make_samples(*keys, kind=list, lengths=(3, 7, 1, 5)):
    def row(key, length):
        is_flag = key.endswith(("mask", "type_ids"))
        return kind(torch.randint(*((2,) if is_flag else (3, 17)), (length,)).tolist())

    return [{key: row(key, length) for key in ("input_ids", *keys)} for length in lengths]


def compare(collator, samples):
    def call():
        torch.manual_seed(0)
        return collator(copy.deepcopy(samples))

    return accelerated(assert_same(call, rtol=0, atol=0))


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_to_multiple_of": 4},
        {"padding": "max_length", "max_length": 9},
        {"padding": "max_length", "max_length": 9, "pad_to_multiple_of": 4},
    ],
)
def test_padding(kind, side, options):
    tokenizer = make_tokenizer(padding_side=side)
    plain = transformers.DataCollatorWithPadding(tokenizer, **options)
    fields = ("token_type_ids", "attention_mask", "special_tokens_mask")
    assert compare(plain, make_samples(*fields, kind=kind))
    extras = {"label": 1, "score": 0.5, "pair": kind([1, 2])}
    assert compare(plain, [extras | sample for sample in make_samples(kind=kind)])
    for name in ("DataCollatorForSeq2Seq", "DataCollatorForTokenClassification"):
        collator = getattr(transformers, name)(tokenizer, **options)
        assert compare(collator, make_samples("labels", kind=kind))


@pytest.mark.parametrize("mlm", [False, True])
def test_language_modelling(mlm):
    collator = transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=mlm)
    with kernels_run() as kernels:
        assert compare(collator, make_samples("attention_mask", "special_tokens_mask"))
    assert kernels == {"pad"}


def test_a_tokenizer_that_wants_no_mask():
    collator = transformers.DataCollatorWithPadding(make_tokenizer(model_input_names=["input_ids"]))
    assert compare(collator, make_samples())
    compare(collator, make_samples("attention_mask"))


ODD_SAMPLES = {
    "none": [],
    "empty": [{"input_ids": []}, {"input_ids": [1]}],
    "all empty": [{"input_ids": []}],
    "no ids": [{"ids": [1]}],
    "a missing key": [{"input_ids": [1], "attention_mask": [1]}, {"input_ids": [1, 2]}],
    "an extra key": [{"input_ids": [1]}, {"input_ids": [1, 2], "labels": [1, 1]}],
    "a short mask": [{"input_ids": [1, 2], "attention_mask": [1]}],
    "a bool mask": [{"input_ids": [1] * n, "attention_mask": [True] * n} for n in (1, 2)],
    "a float mask": [{"input_ids": [1] * n, "attention_mask": [1.0] * n} for n in (1, 2)],
    "float ids": [{"input_ids": torch.tensor([1.5, 2])}, {"input_ids": torch.ones(1)}],
    "ragged labels": [{"input_ids": [1] * n, "labels": [1] * n} for n in (1, 2)],
    "short labels": [{"input_ids": [1, 2], "labels": [1]}],
    "no labels": [{"input_ids": [1, 2], "labels": None}],
    "text": [{"input_ids": [1], "text": "a"}],
    "tuples": [{"input_ids": (1,)}, {"input_ids": (1, 2)}],
    "mixed": [{"input_ids": [1]}, {"input_ids": torch.tensor([1, 2])}],
    "rows of rows": [{"input_ids": torch.ones(1, n).long()} for n in (1, 2)],
    "single ids": [{"input_ids": 1}, {"input_ids": 2}],
    "huge ids": [{"input_ids": [2**63]}],
    "columns": {"input_ids": [[1], [1, 2]]},
}


@pytest.mark.parametrize("case", ODD_SAMPLES)
def test_odd_samples_give_transformers_result_or_error(case):
    compare(transformers.DataCollatorWithPadding(make_tokenizer()), ODD_SAMPLES[case])
    compare(transformers.DataCollatorWithFlattening(), ODD_SAMPLES[case])


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
@pytest.mark.parametrize(
    "options",
    [
        {"padding": False},
        {"padding": "max_length"},
        {"padding": "max_length", "max_length": 4},
        {"max_length": 4},
        {"return_tensors": "np"},
        {"pad_to_multiple_of": 0},
        {"tokenizer": make_tokenizer(pad_token=None)},
    ],
)
def test_other_options_stay_transformers(options):
    collator = transformers.DataCollatorWithPadding(**{"tokenizer": make_tokenizer()} | options)
    assert not compare(collator, make_samples())


def test_a_tokenizer_that_pads_in_its_own_way():
    class Marking(transformers.PreTrainedTokenizerFast):
        def _pad(self, *args, **kwargs):
            return super()._pad(*args, **kwargs) | {"mark": 1}

    tokenizer = make_tokenizer()
    tokenizer.__class__ = Marking
    assert not compare(transformers.DataCollatorWithPadding(tokenizer), make_samples())


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("keys", [(), ("labels", "attention_mask")])
@pytest.mark.parametrize(
    "options",
    [{}, {"return_position_ids": False, "return_seq_idx": True, "return_flash_attn_kwargs": True}],
)
def test_flattening(kind, keys, options):
    collator = transformers.DataCollatorWithFlattening(**options)
    assert compare(collator, make_samples(*keys, kind=kind))


def test_flattening_with_another_separator():
    assert not compare(transformers.DataCollatorWithFlattening(separator_id=0), make_samples())

"""`PadCollator.for_tokenizer` against transformers' collators."""

import pickle
import types

import numpy as np
import pytest
import torch
from torch import tensor
from torch.utils.data import DataLoader

from pyutils import PadCollator
from tests.collate.reference import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:pyutils")

TEXTS = ["the cat sat on the mat", "a dog", "the dog sat on a cat on a mat"]


@pytest.fixture(params=["right", "left"])
def tokenizer(request):
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.BertTokenizer(vocab=vocabulary, padding_side=request.param)


def assert_like(ours, theirs):
    theirs = {key: value for key, value in theirs.items() if value is not None}
    assert_same(dict(sorted(ours.items())), dict(sorted(theirs.items())))


@pytest.mark.parametrize("multiple_of", [1, 8])
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("labels", ["absent", "none", "lists"])
def test_equals_the_seq2seq_collator(backend, tokenizer, labels, masks, multiple_of):
    samples = [
        tokenizer(text, "a cat", return_attention_mask=masks, return_special_tokens_mask=True)
        for text in TEXTS
    ]
    for sample, target in zip(samples, TEXTS[::-1], strict=True):
        if labels != "absent":
            sample["labels"] = tokenizer(target)["input_ids"] if labels == "lists" else None
    theirs = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple_of)
    ours = PadCollator.for_tokenizer(tokenizer, multiple_of=multiple_of)
    assert_like(ours(samples), theirs(samples))
    assert_like(pickle.loads(pickle.dumps(ours))([dict(s) for s in samples]), theirs(samples))


@pytest.mark.parametrize("key", ["label", "labels", "label_ids"])
@pytest.mark.parametrize("labels", [[0, 2, 1], [1, 0.5, 2.5], [[0.0, 1.0]] * 3])
def test_equals_the_padding_collator(backend, tokenizer, key, labels):
    samples = [{**tokenizer(t), key: y} for t, y in zip(TEXTS, labels, strict=True)]
    theirs = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    assert_like(PadCollator.for_tokenizer(tokenizer, multiple_of=8)(samples), theirs(samples))


def test_in_a_worker(tokenizer):
    samples = [{"input_ids": tokenizer(text)["input_ids"], "labels": [1]} for text in TEXTS]
    collator = PadCollator.for_tokenizer(tokenizer)
    (batch,) = DataLoader(samples, 3, collate_fn=collator, num_workers=1)
    assert_like(batch, transformers.DataCollatorForSeq2Seq(tokenizer)(samples))


LEFT = types.SimpleNamespace(pad_token_id=9, padding_side="left")


def test_cut_and_rounding_concern_token_fields_only(backend):
    image, marker = torch.randn(3, 5, 5), object()
    samples = [
        {
            "input_ids": np.array(ids, np.uint16),
            "labels": np.array(ids, np.uint16),
            "weights": [0.5] * len(ids),
            "pixel_values": image,
            "scores": [1] * 5,
            "bbox": [1, 2],
            "offset_mapping": [(1, 2)] * len(ids),
            "word_ids": [None, 0],
            "meta": {len(ids): marker},
            "text": "words",
        }
        for ids in ([1, 2, 3], [4])
    ]
    expected = {
        "input_ids": tensor([[9, 9, 1, 2], [9, 9, 9, 4]]),
        "labels": tensor([[-100, -100, 1, 2], [-100, -100, -100, 4]]),
        "weights": tensor([[0, 0, 0.5, 0.5], [0, 0, 0, 0.5]]),
        "pixel_values": torch.stack([image, image]),
        "scores": torch.ones(2, 5, dtype=torch.int64),
        "bbox": tensor([[1, 2]] * 2),
        "offset_mapping": tensor([[[0, 0]] * 2 + [[1, 2]] * 2, [[0, 0]] * 3 + [[1, 2]]]),
        "word_ids": [[None, 0]] * 2,
        "meta": [{3: marker}, {1: marker}],
        "text": ["words"] * 2,
        "attention_mask": tensor([[0, 0, 1, 1], [0, 0, 0, 1]]),
    }
    assert_same(PadCollator.for_tokenizer(LEFT, max_length=2, multiple_of=4)(samples), expected)


def test_prefixed_fields_and_options_by_key(backend):
    samples = [
        {"chosen_input_ids": ids, "chosen_attention_mask": [1] * len(ids), "chosen_labels": ids}
        for ids in ([1, 2, 3], [4])
    ]
    out = PadCollator.for_tokenizer(
        LEFT, max_length={"chosen_input_ids": 2}, padding_side={"chosen_labels": "right"}
    )(samples)
    assert out["chosen_input_ids"].tolist() == [[1, 2], [9, 4]]
    assert out["chosen_attention_mask"].tolist() == [[1, 1], [0, 1]]
    assert out["chosen_labels"].tolist() == [[1, 2], [4, -100]]


def test_labels_of_each_token_stay_aligned_with_the_ids(backend):
    rows = ([1, 2, 3], [4])
    scores = [{"input_ids": ids, "labels": [i / 2 for i in ids]} for ids in rows]
    out = PadCollator.for_tokenizer(LEFT)(scores)
    assert out["labels"].tolist() == [[0.5, 1, 1.5], [-100, -100, 2]]

    collator = PadCollator.for_tokenizer(
        LEFT,
        max_length=2,
        padding_side={"input_ids": "right"},
        truncation_side={"input_ids": "left"},
    )
    out = collator([{"input_ids": ids, "labels": ids} for ids in rows])
    assert out["input_ids"].tolist() == [[2, 3], [4, 9]]
    assert out["labels"].tolist() == [[2, 3], [4, -100]]
    out = collator([{"input_ids": ids, "labels": y} for ids, y in (rows, rows[::-1])])
    assert out["labels"].tolist() == [[-100, 4], [1, 2]]  # a sequence of their own


def test_errors_say_what_to_do(tokenizer):
    collator = PadCollator.for_tokenizer(tokenizer)
    with pytest.raises(ValueError, match=r"'input_ids' of sample 0 has 2 dim.*return_tensors"):
        collator([tokenizer(text, return_tensors="pt") for text in TEXTS])
    with pytest.raises(TypeError, match="sample 0 has type str"):
        collator(TEXTS)
    with pytest.raises(ValueError, match="sample 1 lacks the key 'labels'"):
        collator([{"input_ids": [1], "labels": [1]}, {"input_ids": [1]}])
    with pytest.raises(ValueError, match="multiple_of must be at least 1"):
        PadCollator.for_tokenizer(tokenizer, multiple_of=0)
    with pytest.raises(TypeError, match=r"processor\.tokenizer"):
        PadCollator.for_tokenizer(object())
    tokenizer.pad_token = None
    with pytest.raises(ValueError, match=r"tokenizer\.pad_token = tokenizer\.eos_token"):
        PadCollator.for_tokenizer(tokenizer)


@pytest.mark.parametrize("make", [list, lambda row: np.array(row, np.uint16)])
@pytest.mark.parametrize("ids", [([5, 6, 7], [8]), ([5], [8])], ids=["aligned", "other lengths"])
def test_any_integer_labels_are_padded_with_the_ignored_label(backend, make, ids):
    rows = zip(ids, ([6, 7, 2], [2]), strict=True)
    samples = [{"input_ids": row, "shift_labels": make(labels)} for row, labels in rows]
    out = PadCollator.for_tokenizer(types.SimpleNamespace(pad_token_id=0))(samples)
    assert out["shift_labels"].tolist() == [[6, 7, 2], [2, -100, -100]]

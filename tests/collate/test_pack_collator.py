import pickle
import types

import numpy as np
import pytest
import torch
from torch import tensor
from torch.utils.data import DataLoader

from pyutils import PackCollator, PadCollator
from tests.collate.reference import assert_same


def int32(values):
    return tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("make", [list, tuple, tensor, lambda ids: np.array(ids, np.uint16)])
def test_two_samples(without_conversion, make):
    expected = {
        "input_ids": tensor([[5, 6, 7, 8, 9]]),
        "labels": tensor([[-100, 6, 7, -100, 9]]),
        "position_ids": tensor([[0, 1, 2, 0, 1]]),
        "seq_idx": int32([[0, 0, 0, 1, 1]]),
        "cu_seq_lens_q": int32([0, 3, 5]),
        "cu_seq_lens_k": int32([0, 3, 5]),
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    rows = [make([5, 6, 7]), make([8, 9])]
    collator = pickle.loads(pickle.dumps(PackCollator()))
    assert_same(collator(rows), expected)
    assert_same(collator([{"input_ids": row} for row in rows]), expected)
    assert_same(collator([{"input_ids": row, "labels": row} for row in rows]), expected)
    assert rows[0][0] == 5


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [list, tensor])
@pytest.mark.parametrize("own_labels", [False, True])
def test_padding_and_other_fields(backend, make, own_labels, workers):
    samples = [
        {
            "ids": make(ids),
            "attention_mask": make([1] * len(ids)),
            "weight": make([0.5] * len(ids)),
            "top": torch.ones(len(ids), 2),
            "score": len(ids),
            "name": str(ids),
        }
        | ({"y": make(ids)} if own_labels else {})
        for ids in ([5, 6], [], [7])
    ]
    collator = PackCollator(key="ids", labels="y", multiple_of=6, padding_value=1)
    (out,) = DataLoader(samples, 3, collate_fn=collator, num_workers=workers)
    expected = {
        "ids": tensor([[5, 6, 7, 1, 1, 1]]),
        "y": tensor([[-100, 6, -100, -100, -100, -100]]),
        "position_ids": tensor([[0, 1, 0, 0, 1, 2]]),
        "seq_idx": int32([[0, 0, 1, 2, 2, 2]]),
        "cu_seq_lens_q": int32([0, 2, 3, 6]),
        "cu_seq_lens_k": int32([0, 2, 3, 6]),
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
        "weight": tensor([[0.5, 0.5, 0.5, 0, 0, 0]]),
        "top": tensor([[[1.0, 1]] * 3 + [[0, 0]] * 3]),
        "score": tensor([2, 1]),
        "name": ["[5, 6]", "[7]"],
    }
    assert_same(out, expected)


def test_rows_long_enough_for_threads(device, backend):
    rows = [torch.randint(9, (n,), device=device) for n in (40_001, 3, 20_000)]
    out = PackCollator(labels=None, multiple_of=2**17, padding_value=9)(rows)
    spare = torch.full((2**17 - 60_004,), 9, device=device)
    assert_same(out["input_ids"], torch.cat([*rows, spare])[None])
    positions = [torch.arange(len(row), device=device) for row in (*rows, spare)]
    assert_same(out["position_ids"], torch.cat(positions)[None])
    assert "labels" not in out and None not in out


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        ({"labels": [1]}, ValueError, "'labels' of sample 1 has 1 tokens, but .*'input_ids' has 2"),
        ({"attention_mask": [1, 0]}, ValueError, "'attention_mask' of sample 1 has a 0"),
        ({"input_ids": [1, 0.5]}, ValueError, "'input_ids' of sample 1 has the value 0.5"),
        ({"input_ids": "ab"}, TypeError, "'input_ids' of sample 1 .* str"),
        ({"extra": 1}, ValueError, "sample 1 has the key 'extra'"),
    ],
)
def test_a_bad_sample_is_named(backend, last, error, message):
    good = {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]}
    with pytest.raises(error, match=message):
        PackCollator()([good, good | last])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"ids": [1]}, "key is 'input_ids', but the samples' fields are 'ids'"),
        ({"input_ids": []}, "needs 1 to .* tokens, got 0"),
        ({"input_ids": [[1]]}, "'input_ids' needs one integer for each token"),
        ({"input_ids": [1], "labels": 1}, "'labels' needs one integer for each token"),
        ({"input_ids": [1], "position_ids": [4]}, "adds the key 'position_ids'"),
    ],
)
def test_bad_batches(backend, sample, message):
    with pytest.raises(ValueError, match=message):
        PackCollator()([sample])


@pytest.mark.parametrize("own_labels", [False, True])
def test_equals_transformers_collator(backend, own_labels):
    transformers = pytest.importorskip("transformers")
    keys = ["input_ids", "labels"][: 1 + own_labels]
    samples = [{key: torch.randint(99, (n,)).tolist() for key in keys} for n in (7, 1, 0, 30, 2)]
    theirs = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    assert_same(PackCollator()(samples), theirs(samples) | {"use_cache": False})


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_llama_learns_the_same_from_a_packed_batch(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, attn_implementation=attention, **sizes
    )
    model = transformers.LlamaForCausalLM(config).double()
    rows = [torch.randint(50, (n,)).tolist() for n in (9, 2, 1, 14)]
    samples = [{"input_ids": row, "labels": row} for row in rows]

    def learn(batch):
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = learn(PadCollator.for_tokenizer(types.SimpleNamespace(pad_token_id=0))(samples))
    packed = PackCollator(multiple_of=16)(samples)
    # transformers computes the norms and the loss in float32.
    assert config.use_cache
    torch.testing.assert_close(learn(packed), expected, rtol=1e-5, atol=1e-6)
    assert abs(learn(packed | {"use_cache": True})[0] - expected[0]) > 1e-4


@pytest.mark.parametrize("key", ["labels", "shift_labels"])
def test_padding_is_ignored_in_labels_that_are_shifted_already(backend, key):
    samples = [{"input_ids": [5, 6], key: [6, 7]}, {"input_ids": [8], key: [9]}]
    out = PackCollator(labels=None, multiple_of=4)(samples)
    assert out[key].tolist() == [[6, 7, 9, -100]]


def test_labels_of_each_sample_are_padded_with_the_ignored_label(backend):
    samples = [{"input_ids": [5] * 3, "span_labels": labels} for labels in ([1, 2], [3])]
    assert PackCollator()(samples)["span_labels"].tolist() == [[1, 2], [3, -100]]


def test_a_nested_mask_is_an_error_and_does_not_end_the_epoch(backend):
    samples = [{"input_ids": [7] * n, "attention_mask": [[1] * n]} for n in (2, 3)]
    with pytest.raises(ValueError, match="'attention_mask' needs one number for each token"):
        list(DataLoader(samples, 2, collate_fn=PackCollator()))


@pytest.mark.parametrize("key", ["input_ids", "labels"])
@pytest.mark.parametrize("make", [lambda x: x, torch.Tensor.numpy])
def test_too_many_tokens_are_refused_before_any_memory_is_taken(backend, key, make):
    huge = make(torch.zeros(1, dtype=torch.uint8).expand(2**50))  # no allocation could succeed
    with pytest.raises(ValueError, match=f"needs 1 to .* tokens, got {2**50}"):
        PackCollator()([{"input_ids": [1]} | {key: huge}])
    with pytest.raises(ValueError, match=f"needs 1 to .* tokens, got {2**50}"):
        PackCollator(multiple_of=2**50)([[1]])

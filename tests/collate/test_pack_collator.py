import pickle
import types

import numpy as np
import pytest
import torch
from torch import tensor
from torch.utils.data import DataLoader

from pyutils import PackCollator, PadCollator
from pyutils.collate import _joiner
from tests.collate.reference import assert_same


def int32(values):
    return tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("make", [list, tuple, tensor, lambda ids: np.array(ids, np.uint16)])
def test_two_samples(backend, monkeypatch, make):
    if backend != "python":
        monkeypatch.setattr(_joiner.Joiner, "_convert", None)  # the kernels take them as they are
    expected = {
        "input_ids": tensor([[5, 6, 7, 8, 9]]),
        "labels": tensor([[-100, 6, 7, -100, 9]]),
        "position_ids": tensor([[0, 1, 2, 0, 1]]),
        "seq_idx": int32([[0, 0, 0, 1, 1]]),
        "cu_seq_lens_q": int32([0, 3, 5]),
        "cu_seq_lens_k": int32([0, 3, 5]),
        "max_length_q": 3,
        "max_length_k": 3,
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
        ({"labels": [1]}, ValueError, "'labels' of sample 1 has 1 steps, but .*'input_ids' has 2"),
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
    assert_same(PackCollator()(samples), theirs(samples))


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

    def learn(batch, **options):
        loss = model(**batch, **options).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = learn(PadCollator.for_tokenizer(types.SimpleNamespace(pad_token_id=0))(samples))
    packed = PackCollator(multiple_of=16)(samples)
    # transformers computes the norms and the loss in float32.
    torch.testing.assert_close(learn(packed, use_cache=False), expected, rtol=1e-5, atol=1e-6)
    # The docs warn of this: with a mask, the samples attend to each other.
    mask = torch.ones_like(packed["input_ids"])
    assert abs(learn(packed, use_cache=False, attention_mask=mask)[0] - expected[0]) > 1e-4


@pytest.mark.parametrize("key", ["labels", "shift_labels"])
def test_padding_is_ignored_in_labels_that_are_shifted_already(backend, key):
    samples = [{"input_ids": [5, 6], key: [6, 7]}, {"input_ids": [8], key: [9]}]
    out = PackCollator(labels=None, multiple_of=4)(samples)
    assert out[key].tolist() == [[6, 7, 9, -100]]

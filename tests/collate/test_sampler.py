import json
import os
import shutil
import signal
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import pyutils
from pyutils import Checkpointer, PadCollator, TokenBatchSampler
from tests.collate.bad_batches import using
from tests.ranks import rank_outcomes, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*so the epoch has .* repeats")

BUDGET = 40
plans = st.fixed_dictionaries(
    {
        "lengths": st.lists(st.integers(0, BUDGET), min_size=1, max_size=120),
        "max_tokens": st.integers(BUDGET, 3 * BUDGET),
        "pack": st.booleans(),
        "max_samples": st.none() | st.integers(1, 6),
        "shuffle": st.booleans(),
        "seed": st.integers(-5, 2**40),
    }
)
groups = st.tuples(st.integers(1, 4), st.integers(1, 3))


def make_ranks(plan, group, state=None):
    size, accumulation = group
    samplers = [
        TokenBatchSampler(**plan, accumulation=accumulation, rank=rank, world_size=size)
        for rank in range(size)
    ]
    for sampler in samplers if state else ():
        sampler.load_state_dict(json.loads(json.dumps(state)))
    return samplers


def indices_in(batches):
    return [index for batch in batches for index in batch]


def log_normal_lengths(count):
    return (
        np.random.default_rng(0).lognormal(np.log(384) - 0.4, 0.9, count).clip(1, 2048).astype(int)
    )


@settings(max_examples=150)
@given(plans, groups)
def test_budget_coverage_and_equal_counts(plan, group):
    samplers, lengths = make_ranks(plan, group), plan["lengths"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        by_rank = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in by_rank} == {len(sampler) for sampler in samplers}
    assert len({len(batches) for batches in by_rank}) == 1 and len(by_rank[0]) % group[1] == 0
    batches = [batch for batches in by_rank for batch in batches]
    for batch in batches:
        sizes = [lengths[index] for index in batch]
        assert (sum(sizes) if plan["pack"] else len(sizes) * max(sizes)) <= plan["max_tokens"]
        assert 1 <= len(batch) <= (plan["max_samples"] or len(lengths))
    seen = indices_in(batches)
    assert set(seen) == set(range(len(lengths)))
    assert len(seen) == max(len(lengths), len(batches))  # repeats only once all are single
    assert bool(caught) == (len(seen) > len(lengths))


@settings(max_examples=150)
@given(plans, st.lists(groups, min_size=2, max_size=4), st.data())
def test_resuming_anywhere_at_other_world_sizes(plan, launches, data):
    everything, seen = set(range(len(plan["lengths"]))), set()
    state = previous = rest = None
    for launch, group in enumerate(launches, 1):
        samplers = make_ranks(plan, group, state)
        if samplers[0].epoch == 1:
            break
        assert len(samplers[0]) == len(make_ranks(plan, group)[0])
        steps = list(zip(*samplers, strict=True))
        if group == previous:
            assert steps == rest
        else:
            assert len(steps) % group[1] == 0
            batches = indices_in(steps)
            assert set(indices_in(batches)) == everything - seen
            assert len(indices_in(batches)) == max(len(everything - seen), len(batches))
        count = len(steps) if launch == len(launches) else data.draw(st.integers(0, len(steps) - 1))
        for sampler in samplers * count:
            sampler.step()
        seen.update(indices_in(indices_in(steps[:count])))
        state, previous, rest = samplers[0].state_dict(), group, steps[count:]
        assert all(sampler.state_dict() == state for sampler in samplers)
    assert seen == everything
    assert list(samplers[0]) == list(at_epoch(make_ranks(plan, group)[0], 1))


def at_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return sampler


@given(plans)
def test_both_backends_pack_alike(plan):
    with using("python"):
        expected = list(TokenBatchSampler(**plan | {"pack": True}))
    with using("native"):
        assert list(TokenBatchSampler(**plan | {"pack": True})) == expected


@pytest.mark.parametrize(("pack", "budget", "least"), [(False, 16384, 0.95), (True, 2048, 0.99)])
def test_few_tokens_are_wasted(pack, budget, least):
    lengths = log_normal_lengths(20_000)
    batches = list(TokenBatchSampler(lengths, budget, pack=pack))
    paid = sum(budget if pack else len(batch) * lengths[batch].max() for batch in batches)
    assert lengths.sum() / paid >= least


@pytest.mark.parametrize("pack", [False, True])
def test_epochs_and_seeds_differ_and_lengths_come_in_no_order(pack):
    lengths = log_normal_lengths(3000)
    first, again, later, other = (
        list(at_epoch(TokenBatchSampler(lengths, 8192, pack=pack, seed=seed), epoch))
        for seed, epoch in [(0, 0), (0, 0), (0, 1), (1, 0)]
    )
    assert first == again
    for batches in (later, other):
        assert len(set(map(frozenset, first)) & set(map(frozenset, batches))) < len(first) / 10
    longest = [lengths[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.25
    fixed = TokenBatchSampler(lengths, 8192, pack=pack, shuffle=False)
    assert list(fixed) == list(at_epoch(fixed, 3))


def test_the_plan_is_what_saved_states_assume():
    """With another plan, a run that resumes from an older checkpoint would skip samples."""
    lengths = [n * 7 % 10 + 1 for n in range(16)]
    packed = [[4], [11, 13], [1, 0, 10], [8, 6], [5], [14], [7], [15], [9, 3], [2, 12]]
    padded = [[5, 15, 2, 12, 9], [1, 11, 8], [7, 4, 14], [6, 3, 13, 0, 10]]
    assert list(TokenBatchSampler(lengths, 10, pack=True)) == packed
    assert list(TokenBatchSampler(lengths, 30)) == padded


def test_position_and_epoch():
    sampler = TokenBatchSampler([1] * 6, 2)
    batches = list(sampler)
    sampler.step()
    assert list(at_epoch(sampler, 0)) == batches[1:] and len(sampler) == 3
    assert list(at_epoch(at_epoch(sampler, 1), 0)) == batches
    for _ in sampler:
        assert sampler.epoch == 0
        sampler.step()
    assert sampler.epoch == 1 and len(list(sampler)) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "seed was 0 and is now 1"), ({"lengths": [2, 1, 2]}, "checksum of lengths")],
)
def test_a_position_in_other_batches_is_refused(change, message):
    options = {"lengths": [1, 2, 2], "max_tokens": 2}
    saved, changed = (
        at_epoch(TokenBatchSampler(**options), 4),
        TokenBatchSampler(**options | change),
    )
    changed.load_state_dict(saved.state_dict())
    assert changed.epoch == 4
    saved.step()
    with pytest.raises(ValueError, match=message):
        changed.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("make", [tuple, iter, torch.tensor, lambda x: np.array(x, np.uint8)])
def test_lengths_of_any_type(make):
    assert list(TokenBatchSampler(make([200, 3, 250]), 500, shuffle=False)) == [[2, 0], [1]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": [1, 9, 10]}, ValueError, "sample 1 has 9 tokens, more than max_tokens=8"),
        ({"lengths": [1, -1]}, ValueError, "sample 1 has the negative length -1"),
        ({"lengths": []}, ValueError, "lengths is empty"),
        ({"lengths": [0.5]}, TypeError, "one integer for each sample, got float64"),
        ({"lengths": [[1], [1, 2]]}, TypeError, "not the samples"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be at most 1"),
        ({"world_size": 2}, ValueError, "pass rank too"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        TokenBatchSampler(**{"lengths": [1], "max_tokens": 8} | options)


def test_a_sampler_made_before_the_process_group_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="every process gets every batch"):
        TokenBatchSampler([1], 1)


DATASET = [{"ids": [index % 7] * (1 + index * 5 % 11), "index": index} for index in range(90)]
LENGTHS = [len(sample["ids"]) for sample in DATASET]


def train(folder, die_after=None):
    """Trains for two epochs and saves each third step. Returns the weights and what it saw."""
    if die_after:
        os.setpgrp()  # a group of this rank and its workers alone
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(7, 7))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = TokenBatchSampler(LENGTHS, 30)
    collator = PadCollator(masks={"ids": "mask"})
    loader = DataLoader(
        DATASET,
        batch_sampler=sampler,
        collate_fn=collator,
        num_workers=2,
        multiprocessing_context="fork",
    )
    checkpoints = Checkpointer(folder, {"model": model, "sampler": sampler})
    step, seen = checkpoints.restore() or 0, []
    while (epoch := sampler.epoch) < 2:
        for batch in loader:
            model(batch["ids"])[batch["mask"]].square().sum().div(30).backward()
            optimizer.step()
            optimizer.zero_grad()
            sampler.step()
            step += 1
            seen.append((step, epoch, batch["index"].tolist()))
            if step % 3 == 0:
                checkpoints.save(step)
            if step == die_after:
                torch.distributed.barrier()
                os.killpg(os.getpid(), signal.SIGKILL)
    return model.module.weight.tolist(), seen


def test_a_killed_run_with_workers_resumes_at_any_world_size(tmp_path):
    whole = run_ranks(train, tmp_path / "whole")
    outcomes = rank_outcomes(train, tmp_path / "killed", 7)
    assert any(f"exit code {-signal.SIGKILL}" in str(outcome) for outcome in outcomes)
    shutil.copytree(tmp_path / "killed", tmp_path / "copy")

    for (weights, seen), (all_weights, all_seen) in zip(
        run_ranks(train, tmp_path / "killed"), whole, strict=True
    ):
        assert seen == all_seen[6:] and weights == all_weights

    visits = [visit for _, seen in whole for visit in seen[:6]]
    visits += indices_in(seen for _, seen in run_ranks(train, tmp_path / "copy", world_size=3))
    for epoch in range(2):
        assert sorted(indices_in(b for _, e, b in visits if e == epoch)) == list(range(90))


def token_weighted_gradient():
    """The docs' recipe, for one optimizer step."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(7, 7))
    sampler = TokenBatchSampler(LENGTHS, 30, accumulation=2)
    collator = PadCollator(-100)
    batches = [collator([DATASET[i] for i in batch]) for batch in list(sampler)[:2]]
    tokens = sum(int((batch["ids"] != -100).sum()) for batch in batches)
    normalizer = pyutils.all_reduce_mean(tokens)
    for batch in batches:
        logits = model(batch["ids"].clamp(min=0)).flatten(0, 1)
        pyutils.cross_entropy(logits, batch["ids"].flatten(), normalizer=normalizer).backward()
    return model.module.weight.grad.tolist(), indices_in(b["index"].tolist() for b in batches)


def test_the_normalizer_weights_every_token_alike():
    (gradient, first), (_, second) = run_ranks(token_weighted_gradient)
    torch.manual_seed(0)
    model = torch.nn.Embedding(7, 7)
    ids = torch.tensor(indices_in(DATASET[index]["ids"] for index in first + second))
    torch.nn.functional.cross_entropy(model(ids), ids).backward()
    torch.testing.assert_close(torch.tensor(gradient), model.weight.grad)

import itertools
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
from support.ranks import rank_outcomes, run_ranks
from tests.collate.bad_batches import using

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


@pytest.mark.slow
@settings(max_examples=100)
@given(plans, st.lists(groups, min_size=2, max_size=4), st.data())
def test_resuming_anywhere_at_other_world_sizes(plan, launches, data):
    everything, seen = set(range(len(plan["lengths"]))), set()
    state = previous = rest = None
    for launch, group in enumerate(launches, 1):
        samplers = make_ranks(plan, group, state)
        if samplers[0].epoch == 1:
            break
        if seen == everything and group != previous:  # only repeats were left
            assert not any(list(sampler) for sampler in samplers)
            break
        assert len(samplers[0]) == len(make_ranks(plan, group)[0])
        steps = list(zip(*make_ranks(plan, group, state), strict=True))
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
        state = samplers[0].state_dict()
        if count:  # A launch that takes no batch deals nothing out again.
            previous, rest = group, steps[count:]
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
        ({"lengths": [1, -1]}, ValueError, "sample 1 has the negative or NaN length -1"),
        ({"lengths": [1, np.nan]}, ValueError, "sample 1 has the negative or NaN length nan"),
        ({"lengths": [(1, 1), (4, 5)]}, ValueError, "sample 1 has 9 tokens, .* raise max_tokens"),
        ({"lengths": []}, ValueError, "lengths is empty"),
        ({"lengths": ["5"]}, TypeError, "one number, or one tuple of them, for each sample"),
        ({"lengths": [[1], [1, 2]]}, TypeError, "not the samples"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be at most 1"),
        ({"world_size": 2}, ValueError, "pass rank too"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        TokenBatchSampler(**{"lengths": [1], "max_tokens": 8} | options)


def iterate_a_sampler_made_before_the_group(store):
    rank = int(os.environ["RANK"])
    sampler = TokenBatchSampler([1] * 8, 2)
    assert len(sampler) == 2
    with pytest.raises(RuntimeError, match="no process group is running"):
        iter(sampler)
    del os.environ["WORLD_SIZE"]  # as after mp.spawn
    unaware = TokenBatchSampler([1] * 8, 2)
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    batches = list(sampler)
    assert batches == list(unaware)
    torch.distributed.barrier()
    return indices_in(batches)


@pytest.mark.slow
def test_a_sampler_made_before_the_process_group(tmp_path):
    shares = run_ranks(iterate_a_sampler_made_before_the_group, tmp_path / "s", start_group=False)
    assert sorted(indices_in(shares)) == list(range(8))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("count", [12, 60, 400, 20_000])
def test_every_epoch_has_the_same_number_of_batches(pack, count):
    lengths = log_normal_lengths(count)
    sampler, orders = TokenBatchSampler(lengths, 4096, pack=pack), set()
    size = len(sampler)
    for epoch in range(12):
        batches = list(at_epoch(sampler, epoch))
        assert len(batches) == size == len(at_epoch(TokenBatchSampler(lengths, 4096, pack=pack), 5))
        assert sorted(indices_in(batches)) == list(range(count))
        orders.add(str(batches))
    assert len(orders) == 12 or size < 8


def test_a_loop_that_calls_nothing_gets_a_new_order_each_epoch():
    sampler, reference = (TokenBatchSampler(log_normal_lengths(300), 4096) for _ in range(2))
    next(iter(sampler))  # a look at one batch is no epoch
    for epoch in range(3):
        assert sampler.epoch == sampler.state_dict()["epoch"] == epoch
        assert list(itertools.islice(sampler, len(sampler))) == list(at_epoch(reference, epoch))


@pytest.mark.parametrize("killed_at", range(1, 9))
def test_a_loop_that_saves_its_own_epoch_repeats_nothing(killed_at):
    def train(first_epoch=0, state=None):
        sampler = TokenBatchSampler([1] * 8, 2)
        if state:
            sampler.load_state_dict(state)
        for epoch in range(first_epoch, 2):
            sampler.set_epoch(epoch)
            for batch in sampler:
                sampler.step()
                yield batch, epoch, sampler.state_dict()

    whole = list(train())
    assert len(whole) == 8 and list(train(*whole[killed_at - 1][1:])) == whole[killed_at:]


def test_workers_that_fetch_to_the_end_of_a_resumed_epoch_do_not_move_its_state():
    saved, sampler = (TokenBatchSampler([1] * 6, 2) for _ in range(2))
    saved.step()
    sampler.load_state_dict(saved.state_dict())
    assert len(list(sampler)) == 2 and sampler.state_dict() == saved.state_dict()


def test_a_stored_state_whose_epoch_had_more_batches_gives_each_remaining_sample_once():
    lengths = log_normal_lengths(400)
    old = TokenBatchSampler(lengths, 4096)
    epoch = next(e for e in range(1, 99) if old._draw(e).batches > len(old))
    batches = list(old._draw(epoch).indices())  # what version 0.2.0 gave in that epoch
    state = old.state_dict() | {
        "epoch": epoch,
        "steps": 5,
        "samples_done": len(indices_in(batches[:5])),
    }
    del state["fixed_count"]
    for done in (5, 6):  # and again from the state that is saved next
        sampler = TokenBatchSampler(lengths, 4096)
        sampler.load_state_dict(state)
        assert list(sampler) == batches[done:]
        sampler.step()
        state = sampler.state_dict()


def test_two_sided_lengths():
    random = np.random.default_rng(0)
    source = random.lognormal(3.2, 0.6, 30_000)
    pairs = np.stack([source, source * random.lognormal(0, 0.25, len(source))], 1).astype(int) + 1
    batches = list(TokenBatchSampler(list(map(tuple, pairs)), 4096))
    costs = [len(batch) * pairs[batch].max(0).sum() for batch in batches]
    assert max(costs) <= 4096 and sorted(indices_in(batches)) == list(range(len(pairs)))
    assert pairs.sum() / (4096 * len(batches)) > 0.85
    assert all(pairs[b].sum() <= 4096 for b in TokenBatchSampler(pairs, 4096, pack=True))


@pytest.mark.parametrize("pack", [False, True])
def test_fractional_lengths(pack):
    assert [len(batch) for batch in TokenBatchSampler([0.25] * 12, 1.5, pack=pack)] == [6, 6]
    assert list(TokenBatchSampler([0.3], 0.3, pack=pack)) == [[0]]
    seconds = np.random.default_rng(0).uniform(0.1, 20, 5000)
    batches = list(TokenBatchSampler(seconds, 120.5, pack=pack))
    assert max(seconds[b].sum() if pack else len(b) * seconds[b].max() for b in batches) <= 120.5
    assert seconds.sum() / (120.5 * len(batches)) > 0.9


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_normalizer_weights_every_token_alike():
    (gradient, first), (_, second) = run_ranks(token_weighted_gradient)
    torch.manual_seed(0)
    model = torch.nn.Embedding(7, 7)
    ids = torch.tensor(indices_in(DATASET[index]["ids"] for index in first + second))
    torch.nn.functional.cross_entropy(model(ids), ids).backward()
    torch.testing.assert_close(torch.tensor(gradient), model.weight.grad)

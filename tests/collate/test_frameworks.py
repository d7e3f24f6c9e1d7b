"""Token batches in real runs of a plain loop, accelerate, Trainer and Lightning."""

import concurrent.futures
import copy
import multiprocessing

import pytest
import torch
import transformers

import pyutils
from pyutils.integrations.hf import batch_by_tokens, fuse_loss
from tests.collate import corpora, runs
from tests.collate.corpora import BUDGET, VOCABULARY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("token batches")]


@pytest.fixture(scope="module")
def launcher():
    """Calls a function in a process that imports the frameworks once, for all the ranks."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize(
    ("kind", "workers", "size"), [("map", 0, 1), ("map", 2, 2), ("stream", 2, 1), ("stream", 0, 2)]
)
@pytest.mark.parametrize("framework", runs.LOOPS)
def test_a_killed_run_with_dropout_resumes_bit_for_bit(
    launcher, tmp_path, framework, kind, workers, size
):
    launcher(runs.check_killed_run, tmp_path, framework, kind, workers, size)


def test_a_run_resumes_on_another_number_of_ranks(launcher, tmp_path):
    launcher(runs.check_another_world_size, tmp_path)


def test_a_stream_is_refused_on_another_number_of_ranks(launcher, tmp_path):
    with pytest.raises(Exception, match="the world size was 2 and is now 1"):
        launcher(runs.check_stream_on_another_world_size, tmp_path)


@pytest.mark.parametrize("dispatch", [False, True])
def test_accelerate_may_not_divide_a_samplers_batches_again(launcher, dispatch):
    with pytest.raises(RuntimeError, match="accelerate would divide batches"):
        launcher(runs.on_ranks, 2, runs.prepare_a_sampler, dispatch)


def make_model(name, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
    if name not in ("mamba", "rwkv", "xlstm"):
        sizes["num_attention_heads"] = 2
    return auto.from_config(transformers.AutoConfig.for_model(name, **sizes | options))


def step_error(folder, name, pack, fused):
    """How far one step of Trainer is from a step on the mean over all labels, in one batch."""
    dropouts = ("resid_pdrop", "embd_pdrop", "attn_pdrop") if name == "gpt2" else ()
    model = make_model(name, **dict.fromkeys(dropouts, 0.0))
    reference, samples = copy.deepcopy(model), corpora.samples(12)
    samples.append({"input_ids": [5] * BUDGET, "labels": [-100] * BUDGET})
    loss = reference(**next(iter(pyutils.TokenLoader(samples, 999, world_size=1)))).loss
    loss.backward()

    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "num_train_epochs": 1}
    options["logging_steps"] = 1  # which takes the mean of the ranks' losses
    trainer = runs.make_trainer(model, samples, folder, gradient_accumulation_steps=9, **options)
    if fused:
        fuse_loss(model)
    batch_by_tokens(trainer, BUDGET, pack=pack)
    result = trainer.train()
    assert result.global_step == 1 and len(trainer.get_train_dataloader()) > 2
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-5)
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return max((new - (old - old.grad)).abs().max().item() for new, old in pairs)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("name", "pack", "fused"), [("gpt2", False, True), ("gpt2", True, False), ("mpt", False, False)]
)
def test_each_label_weighs_the_same_under_trainer(launcher, tmp_path, size, name, pack, fused):
    assert max(launcher(runs.on_ranks, size, step_error, tmp_path, name, pack, fused)) < 1e-6


SMALL = {"intermediate_size": 32, "num_key_value_heads": 2}
LEAKING = {
    "bloom": {},
    "mpt": {},
    "mamba": {},
    "jamba": SMALL | {"num_experts": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "rwkv": {},
    "xlstm": {"hidden_size": 128, "num_heads": 2, "chunk_size": 8},
    "recurrent_gemma": SMALL | {"num_hidden_layers": 3},
    "roberta": {"intermediate_size": 32, "is_decoder": True},
}


@pytest.mark.parametrize("name", LEAKING)
def test_a_model_that_mixes_packed_samples_is_refused(tmp_path, name):
    trainer = runs.make_trainer(make_model(name, **LEAKING[name]), corpora.samples(4), tmp_path)
    with pytest.raises(ValueError, match=r"cannot be trained on packed .*: a sample's outputs"):
        batch_by_tokens(trainer, BUDGET, pack=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_a_model_that_keeps_them_apart_is_left_as_it_was(tmp_path, name, dtype):
    model = make_model(name, **SMALL).to(dtype)
    trainer, state = runs.make_trainer(model, corpora.samples(4), tmp_path), torch.get_rng_state()
    batch_by_tokens(trainer, BUDGET, pack=True)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert all(
        "cu_seq_lens_q" in b for b, _ in zip(trainer.get_train_dataloader(), "ab", strict=False)
    )


def test_what_trainer_cannot_do_right_is_refused(tmp_path):
    def make(**options):
        return runs.make_trainer(make_model("gpt2"), corpora.samples(4), tmp_path, **options)

    make(max_steps=1, save_strategy="steps", per_device_train_batch_size=1).train()
    batch_by_tokens(trainer := make(max_steps=2), BUDGET)
    with pytest.raises(ValueError, match="saved without batch_by_tokens"):
        trainer.train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="called for this trainer already"):
        batch_by_tokens(trainer, BUDGET)
    (trainer := make()).data_collator = lambda samples: samples
    with pytest.raises(ValueError, match="may do more than pad"):
        batch_by_tokens(trainer, BUDGET, pack=True)

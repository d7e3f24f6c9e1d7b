"""The head of a model under the real ``Trainer``, beside the same run with no patch."""

import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

import pyutils
from pyutils.loss import _fusion
from pyutils.patching import _kernels
from support.ranks import run_ranks
from tests.integrations.tiny import VOCAB, tiny_model
from tests.integrations.trainers import logged, make_trainer, make_trainer_on_ranks, whole
from tests.patching.compare import accelerated, kernels_run

pytestmark = pytest.mark.slow

MODELS = {
    "llama": transformers.AutoModelForCausalLM,
    "gemma2": transformers.AutoModelForCausalLM,
    "bert": transformers.AutoModelForMaskedLM,
}


@pytest.fixture(autouse=True)
def _any_head_is_large(monkeypatch):
    monkeypatch.setattr(_kernels, "LARGE_HEAD", VOCAB)
    monkeypatch.setattr(_fusion, "FEWEST_LOGITS", 0)


def compare_runs(make):
    """Returns the patched run's report, its kernels and its trainer."""

    def train():
        trainer = make()
        trainer.train()
        state = {name: whole(value) for name, value in trainer.model.state_dict().items()}
        return trainer, (logged(trainer), logged(trainer, "eval_loss"), state)

    _, expected = train()
    with pyutils.patch() as handle, kernels_run() as kernels:
        trainer, result = train()
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)
    return handle.report(), kernels, trainer


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("name", MODELS)
def test_the_head_is_fused(name, smoothing, tmp_path):
    options = {"label_smoothing_factor": smoothing, "eval_strategy": "steps", "eval_steps": 3}
    report, kernels, trainer = compare_runs(
        lambda: make_trainer(tmp_path, tiny_model(name, auto=MODELS[name]), **options)
    )
    assert accelerated(report, "compute_loss") == 11 and "left alone: evaluation" in report
    assert any("cross_entropy" in kernel for kernel in kernels)
    assert b"pyutils" not in pickle.dumps(trainer.model)


def test_peft(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    report, *_ = compare_runs(
        lambda: make_trainer(
            tmp_path, peft.get_peft_model(tiny_model(), config), label_smoothing_factor=0.1
        )
    )
    assert accelerated(report, "compute_loss") == 11


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        loss, output = super().compute_loss(model, inputs, return_outputs=True, **options)
        return loss + output.logits.square().mean()


def hook(trainer):
    trainer.model.register_forward_hook(lambda _, args, output: output.logits.argmax() * 0 or None)


def loss_function(trainer):
    trainer.compute_loss_func = lambda output, labels, **_: output.logits.square().mean()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda trainer: setattr(trainer, "__class__", OwnLoss), "wants the logits"),
        (loss_function, "compute_loss_func"),
        (hook, "forward hooks"),
    ],
)
def test_whatever_may_read_the_logits_gets_them(change, reason, tmp_path):
    def make():
        change(trainer := make_trainer(tmp_path))
        return trainer

    report, *_ = compare_runs(make)
    assert accelerated(report, "compute_loss") == 0 and reason in report


def on_two_ranks(folder):
    _kernels.LARGE_HEAD, _fusion.FEWEST_LOGITS = VOCAB, 0
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard_cp",))
    make = partial(make_trainer_on_ranks, folder, None, max_steps=2)
    return [compare_runs(partial(make, sharding))[0] for sharding in (None, mesh)]


def test_ddp_and_fsdp2(tmp_path):
    for reports in run_ranks(on_two_ranks, tmp_path, timeout=300):
        assert [accelerated(report, "compute_loss") for report in reports] == [4, 4], reports

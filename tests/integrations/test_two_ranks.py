"""FSDP2 and both trainers on two ranks, in one launch, since importing them takes longest."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("lightning")

from lightning.pytorch.plugins.environments import LightningEnvironment

from pyutils.integrations.hf import EMACallback, fuse_loss
from support.ranks import run_ranks
from tests.integrations import lightning_runs, trainers
from tests.integrations.tiny import assert_same_step, batch, step, tiny_model


def check_ema_callback(folder):
    def start(name):
        every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
        trainer = trainers.make_trainer(
            folder / name, save_steps=2, load_best_model_at_end=True, **every
        )
        trainer.add_callback(callback := EMACallback(trainer, 0.7, warmup=False))
        return trainer, callback

    unbroken, expected = start("unbroken")
    unbroken.add_callback(recorder := trainers.Recorder())
    unbroken.train()
    best = recorder.history[: unbroken.state.best_global_step + 1]
    torch.testing.assert_close(expected.ema.shadow, trainers.average_of(best, 0.7))
    assert unbroken.evaluate()["eval_loss"] == unbroken.state.best_metric

    killed, _ = start("broken")
    killed.add_callback(trainers.Killer(step=3))
    with pytest.raises(trainers.Killed):
        killed.train()
    dist.barrier()
    resumed, callback = start("broken")
    resumed.train(resume_from_checkpoint=True)
    assert trainers.logged(resumed, "eval_loss") == trainers.logged(unbroken, "eval_loss")[:3]
    torch.testing.assert_close(callback.ema.shadow, expected.ema.shadow, rtol=0, atol=0)


def check_fsdp2(fuse_first, head_on_its_own):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model):
        for layer in [*model.model.layers, *[model.lm_head] * head_on_its_own]:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def whole_step(model):
        result = step(model, batch(seed=dist.get_rank()))
        return result._replace(gradients={n: g.full_tensor() for n, g in result.gradients.items()})

    stock, model = (tiny_model(tie_word_embeddings=not head_on_its_own) for _ in range(2))
    expected = whole_step(shard(stock))
    handle = fuse_loss(model) if fuse_first else None
    shard(model)
    handle = handle or fuse_loss(model)
    whole_step(model)
    assert_same_step(actual := whole_step(model), expected)
    assert actual.logits is None
    handle.remove()
    assert torch.equal(whole_step(model).logits, expected.logits)


def check_lightning(folder):
    def options():
        return {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()]}

    model, callback = lightning_runs.check_resume(folder, options)
    assert model.trainer.world_size == 2
    torch.testing.assert_close(callback.ema.shadow, lightning_runs.average_of(model.history))
    return callback.ema.shadow


def check_ema_under_fsdp2(folder):
    """accelerate has no FSDP on the CPU, so the model is sharded by hand and stepped by hand."""
    from torch.distributed.fsdp import fully_shard

    trainer = trainers.make_trainer(folder)
    trainer.add_callback(callback := EMACallback(trainer, 0.5, warmup=False))
    model, before = trainer.model, trainers.weights(trainer.model)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    callback.on_train_begin(trainer.args, trainer.state, trainer.control)
    with torch.no_grad():
        model(**batch())
    callback._save(folder)
    dist.barrier()
    torch.testing.assert_close(torch.load(folder / "ema.pt")["shadow"], before)
    for weight in model.state_dict().values():  # which reshards
        weight.zero_()
    callback.ema.update()
    callback._load(folder)
    torch.testing.assert_close(callback.ema.model_state_dict(), before)


def check_everything(folder):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    warnings.filterwarnings("error", "fuse_loss")
    for options in [(True, False), (False, False), (True, True)]:
        check_fsdp2(*options)
    check_ema_callback(folder)
    check_ema_under_fsdp2(folder / "sharded")
    return check_lightning(folder / "lightning")


@pytest.mark.slow
def test_two_ranks(tmp_path):
    first, second = run_ranks(check_everything, tmp_path, timeout=180)
    torch.testing.assert_close(first, second, rtol=0, atol=0)

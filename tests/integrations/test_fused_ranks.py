"""`fuse_loss` under DDP and FSDP2 on two ranks, in one launch, since importing takes longest."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

transformers = pytest.importorskip("transformers")

from pyutils import fuse_loss  # noqa: E402
from pyutils.loss import _fusion  # noqa: E402
from support.ranks import run_ranks  # noqa: E402
from tests.integrations.tiny import assert_same_step, batch, step, tiny_model  # noqa: E402
from tests.integrations.trainers import logged, make_trainer_on_ranks, whole  # noqa: E402


def check_by_hand(mesh, groups, tolerance=2e-5, **options):
    """``groups(model)`` are sharded apart from the rest, and freed after their forward."""

    def shard(model):
        for group in [*model.model.layers, *groups(model)]:
            fully_shard(group, mesh=mesh, reshard_after_forward=True, **options)
        return fully_shard(model, mesh=mesh, **options)

    def whole_step(model):
        result = step(model, batch(seed=dist.get_rank()))
        return result._replace(gradients={n: whole(g) for n, g in result.gradients.items()})

    expected = whole_step(shard(tiny_model()))
    model = shard(tiny_model())
    handle = fuse_loss(model)
    for _ in range(2):
        actual = whole_step(model)
        assert actual.logits is None
        assert_same_step(actual, expected, tolerance)
    with pytest.raises(RuntimeError, match="before backward"):
        handle.token_stats()
    handle.remove()
    assert torch.equal(whole_step(model).logits, expected.logits)


def check_trainer(folder, mesh, **settings):
    results, seen = [], []
    for fused in (False, True):
        model = tiny_model(**settings)
        options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
        trainer = make_trainer_on_ranks(folder, model, mesh, **options)
        if fused:
            fuse_loss(model)
            model.register_forward_hook(lambda _, args, output: seen.append(output.logits))
        trainer.train()
        assert isinstance(model.get_output_embeddings(), FSDPModule) == (mesh is not None)
        state = {name: whole(value) for name, value in model.state_dict().items()}
        results.append((logged(trainer), logged(trainer, "eval_loss"), state))
    assert set(seen) == {None}
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def check_everything(folder):
    warnings.filterwarnings("error", "fuse_loss")
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard_cp",))
    check_by_hand(mesh, lambda model: [model.lm_head])
    _fusion.FEWEST_LOGITS = 0  # from here on, as for a large head
    check_by_hand(mesh, lambda model: [])
    check_by_hand(mesh, lambda model: [model.lm_head])
    check_by_hand(mesh, lambda model: [[model.model.norm, model.lm_head]])
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    check_by_hand(mesh, lambda model: [model.lm_head], tolerance=5e-2, mp_policy=mixed)
    check_trainer(folder, None)
    check_trainer(folder, mesh, tie_word_embeddings=False)
    check_trainer(folder, mesh, tie_word_embeddings=True)
    check_trainer(folder, mesh, model_type="distilbert", auto=transformers.AutoModelForMaskedLM)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    run_ranks(check_everything, tmp_path, timeout=300)

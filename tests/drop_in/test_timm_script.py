"""A fine-tuning script in the family's style, on timm's parts, whose `utils.py` is one line."""

import os
import types
from argparse import Namespace
from unittest import mock

import pytest
import torch

from support.ranks import run_ranks


def make_average(kind, model, utils):
    import timm.utils

    if kind == "EMA":
        return utils.EMA(model, 0.9, buffers="average")
    return getattr(timm.utils, kind)(model, decay=0.9)


def fine_tune(args, kind, utils):
    import timm

    utils.init_distributed_mode(args)
    utils.fix_random_seeds(utils.get_rank())
    images, labels = torch.randn(4, 4, 3, 8, 8), torch.randint(5, (4, 4))
    mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=5)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 1, "num_classes": 5}
    model = model_without_ddp = timm.create_model("deit_tiny_patch16_224", **sizes)
    if args.distributed:
        model = torch.nn.parallel.DistributedDataParallel(model)
    average = make_average(kind, model_without_ddp, utils)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler, criterion = utils.NativeScalerWithGradNormCount(), timm.loss.SoftTargetCrossEntropy()
    rates = utils.cosine_scheduler(0.01, 0, 3, 2, warmup_epochs=1, start_warmup_value=0.001)
    utils.auto_load_model(args, model, model_without_ddp, optimizer, scaler, average)

    for epoch in range(args.start_epoch, args.epochs):
        utils.fix_random_seeds(10 * epoch + utils.get_rank())
        logger = utils.MetricLogger(delimiter="  ")
        for index in logger.log_every(range(4), 10):
            optimizer.param_groups[0]["lr"] = rates[2 * epoch + index // 2]
            inputs, targets = mixup(images[index].clone(), labels[index])
            loss = criterion(model(inputs), targets)
            norm = scaler(loss, optimizer, 1.0, model.parameters(), update_grad=index % 2 == 1)
            if norm is not None:
                optimizer.zero_grad()
                average.update(*([] if kind == "EMA" else [model_without_ddp]))
            mean, scale = utils.all_reduce_mean(loss.item()), scaler.state_dict()["scale"]
            logger.update(loss=mean, grad_norm=norm, loss_scale=scale)
        logger.synchronize_between_processes()
        utils.save_model(args, epoch, model, model_without_ddp, optimizer, scaler, average)
    torch.distributed.barrier()
    assert logger.grad_norm.count == 2 * utils.get_world_size()
    saved = utils.safe_torch_load(args.output_dir / f"checkpoint-{epoch}.pth")
    return dict(model_without_ddp.state_dict()), dict(saved["model_ema"])


def whole_and_resumed(root):
    import timm.loss  # noqa: F401

    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
    utils = types.ModuleType("utils")
    exec("from pyutils import *", vars(utils))
    results = {}
    for kind in ("ModelEma", "ModelEmaV3", "EMA"):
        for name, epochs in ("whole", 3), ("resumed", 1), ("resumed", 3):
            args = Namespace(output_dir=root / kind / name, epochs=epochs, start_epoch=0)
            args.resume, args.auto_resume, args.dist_url = "", True, "env://"
            with mock.patch("torch.cuda.is_available", lambda: False):
                results[kind, name] = fine_tune(args, kind, utils)
        assert (args.start_epoch, args.distributed) == (1, utils.get_world_size() > 1)
    return results


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_end_equal_and_a_resumed_run_equals_a_whole_one(tmp_path, ranks):
    pytest.importorskip("timm")
    results = run_ranks(
        whole_and_resumed, tmp_path, world_size=ranks, start_group=ranks > 1, timeout=180
    )
    for result in results:
        for (kind, _), (weights, average) in result.items():
            torch.testing.assert_close(
                (weights, average), results[0][kind, "whole"], rtol=0, atol=0
            )
            assert not torch.equal(weights["head.weight"], average["head.weight"])

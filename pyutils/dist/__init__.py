"""Process-group queries that also work with no group. Other names are ``torch.distributed``'s."""

from typing import Any

import torch.distributed

from pyutils._core.ranks import get_rank, get_world_size, is_enabled, is_main_process
from pyutils.dist._batch_sizes import get_effective_batch_size, get_effective_num_gpus, get_num_train_optimization_steps
from pyutils.dist._launch import find_free_port, init_distributed_mode
from pyutils.dist._reductions import dist_all_gather_dict_avg, gather_score, reduce_dict

__all__ = ["get_effective_batch_size", "get_effective_num_gpus", "get_num_train_optimization_steps", "find_free_port", "dist_all_gather_dict_avg", "gather_score", "reduce_dict","get_rank", "get_world_size", "init_distributed_mode", "is_enabled", "is_main_process"]


def __getattr__(name: str) -> Any:
    # A star import rebinds the `dist` of a script that had `import torch.distributed as dist`.
    try:
        return getattr(torch.distributed, name)
    except AttributeError:
        raise AttributeError(
            f"neither {__name__} nor torch.distributed has an attribute {name!r}"
        ) from None

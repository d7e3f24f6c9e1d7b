"""Process-group queries that also work with no group. Other names are ``torch.distributed``'s."""

from typing import Any

import torch.distributed

from pyutils._core.ranks import get_rank, get_world_size, is_enabled as is_enabled, is_main_process
from pyutils.dist._batch_sizes import (
    get_effective_batch_size,
    get_effective_num_gpus,
    get_num_train_optimization_steps,
)
from pyutils.dist._launch import (
    find_free_port,
    init_distributed_mode,
    is_dist_avail_and_initialized,
    setup_for_distributed,
)
from pyutils.dist._reductions import (
    all_reduce_mean,
    dist_all_gather_dict_avg,
    gather_score,
    reduce_dict,
)

__all__ = [
    "all_reduce_mean",
    "dist_all_gather_dict_avg",
    "find_free_port",
    "gather_score",
    "get_effective_batch_size",
    "get_effective_num_gpus",
    "get_num_train_optimization_steps",
    "get_rank",
    "get_world_size",
    "init_distributed_mode",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "reduce_dict",
    "setup_for_distributed",
]


def __getattr__(name: str) -> Any:
    # A star import rebinds the `dist` of a script that had `import torch.distributed as dist`.
    try:
        return getattr(torch.distributed, name)
    except AttributeError:
        raise AttributeError(
            f"neither {__name__} nor torch.distributed has an attribute {name!r}"
        ) from None

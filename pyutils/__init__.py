"""Fast kernels and dependable helpers for PyTorch training loops."""

from pyutils import _moved, dist
from pyutils._core.types import FloatOrTensor
from pyutils.checkpoint import (
    Checkpointer,
    DamagedCheckpointError,
    export_weights,
    interpolate_optimizer,
    load_checkpoint,
    load_pretrained_weights,
    restart_from_checkpoint,
    safe_torch_load,
    save_checkpoint,
    save_on_master,
)
from pyutils.collate import PackCollator, PadCollator, TokenBatchSampler, collate_fn
from pyutils.collate import pad_sequence as pad_sequence
from pyutils.datafiles import IncrementalNPZ, write_lmdb
from pyutils.dist import (
    all_reduce_mean,
    dist_all_gather_dict_avg,
    find_free_port,
    gather_score,
    get_effective_batch_size,
    get_effective_num_gpus,
    get_num_train_optimization_steps,
    get_rank,
    get_world_size,
    init_distributed_mode,
    is_dist_avail_and_initialized,
    is_main_process,
    reduce_dict,
    setup_for_distributed,
)
from pyutils.ema import EMA, PostHocEMA, ema_update_, reconstruct_ema
from pyutils.experiment import (
    as_numpy,
    bool_flag,
    check_is_dir,
    check_is_file,
    fix_random_seeds,
    gen_derangement,
    get_expname,
    get_sha,
    has_batchnorms,
    int_or_str,
    kaggle_setup,
    path_to_datetime,
    set_random_seeds,
)
from pyutils.loss import CrossEntropyLoss as CrossEntropyLoss
from pyutils.loss import LabelSmoothingCrossEntropy, linear_token_stats, token_stats
from pyutils.loss import cross_entropy as cross_entropy
from pyutils.loss import linear_cross_entropy as linear_cross_entropy
from pyutils.meters import (
    AverageMeter,
    JsonLog,
    MetricLogger,
    MetricsAccumulator,
    SmoothedValue,
    accuracy,
    dict2markdown,
)
from pyutils.oom import (
    BatchSizeTuner,
    Interval,
    MemorySafeModel,
    find_batch_size,
    is_oom_error,
    wrap_cuda_oom_error,
)
from pyutils.training import (
    NativeScalerWithGradNormCount,
    auto_load_model,
    cosine_scheduler,
    get_grad_norm_,
    load_model,
    save_model,
)

__version__ = "0.2.0"

# Names that torch also has are left out, so that a star import replaces none of torch's.
__all__ = [
    "EMA",
    "AverageMeter",
    "BatchSizeTuner",
    "Checkpointer",
    "DamagedCheckpointError",
    "FloatOrTensor",
    "IncrementalNPZ",
    "Interval",
    "JsonLog",
    "LabelSmoothingCrossEntropy",
    "MemorySafeModel",
    "MetricLogger",
    "MetricsAccumulator",
    "NativeScalerWithGradNormCount",
    "PackCollator",
    "PadCollator",
    "PostHocEMA",
    "SmoothedValue",
    "TokenBatchSampler",
    "accuracy",
    "all_reduce_mean",
    "as_numpy",
    "auto_load_model",
    "bool_flag",
    "check_is_dir",
    "check_is_file",
    "collate_fn",
    "cosine_scheduler",
    "dict2markdown",
    "dist",
    "dist_all_gather_dict_avg",
    "ema_update_",
    "export_weights",
    "find_batch_size",
    "find_free_port",
    "fix_random_seeds",
    "gather_score",
    "gen_derangement",
    "get_effective_batch_size",
    "get_effective_num_gpus",
    "get_expname",
    "get_grad_norm_",
    "get_num_train_optimization_steps",
    "get_rank",
    "get_sha",
    "get_world_size",
    "has_batchnorms",
    "init_distributed_mode",
    "int_or_str",
    "interpolate_optimizer",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "is_oom_error",
    "kaggle_setup",
    "linear_token_stats",
    "load_checkpoint",
    "load_model",
    "load_pretrained_weights",
    "path_to_datetime",
    "reconstruct_ema",
    "reduce_dict",
    "restart_from_checkpoint",
    "safe_torch_load",
    "save_checkpoint",
    "save_model",
    "save_on_master",
    "set_random_seeds",
    "setup_for_distributed",
    "token_stats",
    "wrap_cuda_oom_error",
    "write_lmdb",
]

_moved.install()

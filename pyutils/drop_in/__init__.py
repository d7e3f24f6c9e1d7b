"""Stand-ins for what training scripts keep in their ``utils.py``."""

from pyutils._core.conversion import as_numpy
from pyutils._core.interpolate import interpolate_optimizer
from pyutils._core.pickling import alias_for_pickles
from pyutils.drop_in._arguments import bool_flag, check_is_dir, check_is_file, int_or_str
from pyutils.drop_in._epochs import auto_load_model, load_model, save_model
from pyutils.drop_in._experiment import (
    fix_random_seeds,
    get_expname,
    get_sha,
    path_to_datetime,
    set_random_seeds,
)
from pyutils.drop_in._files import (
    load_checkpoint,
    restart_from_checkpoint,
    save_checkpoint,
    save_on_master,
)
from pyutils.drop_in._kaggle import kaggle_setup
from pyutils.drop_in._pretrained import load_pretrained_weights
from pyutils.drop_in._training import (
    NativeScalerWithGradNormCount,
    cosine_scheduler,
    gen_derangement,
    get_grad_norm_,
    has_batchnorms,
)

__all__ = [
    "NativeScalerWithGradNormCount",
    "as_numpy",
    "auto_load_model",
    "bool_flag",
    "check_is_dir",
    "check_is_file",
    "cosine_scheduler",
    "fix_random_seeds",
    "gen_derangement",
    "get_expname",
    "get_grad_norm_",
    "get_sha",
    "has_batchnorms",
    "int_or_str",
    "interpolate_optimizer",
    "kaggle_setup",
    "load_checkpoint",
    "load_model",
    "load_pretrained_weights",
    "path_to_datetime",
    "restart_from_checkpoint",
    "save_checkpoint",
    "save_model",
    "save_on_master",
    "set_random_seeds",
]

NativeScalerWithGradNormCount.__module__ = "pyutils"
alias_for_pickles(
    "pyutils.training._scaler", NativeScalerWithGradNormCount=NativeScalerWithGradNormCount
)

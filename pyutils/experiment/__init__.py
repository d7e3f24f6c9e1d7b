"""Small helpers for a run: its arguments, seeds, name, commit and credentials."""

from pyutils._core.conversion import as_numpy
from pyutils.experiment._arguments import bool_flag, check_is_dir, check_is_file, int_or_str
from pyutils.experiment._batchnorm import has_batchnorms
from pyutils.experiment._derangement import gen_derangement
from pyutils.experiment._git import get_sha
from pyutils.experiment._kaggle import kaggle_setup
from pyutils.experiment._naming import get_expname, path_to_datetime
from pyutils.experiment._seeding import fix_random_seeds, set_random_seeds

__all__ = [
    "as_numpy",
    "bool_flag",
    "check_is_dir",
    "check_is_file",
    "fix_random_seeds",
    "gen_derangement",
    "get_expname",
    "get_sha",
    "has_batchnorms",
    "int_or_str",
    "kaggle_setup",
    "path_to_datetime",
    "set_random_seeds",
]

"""Names that have moved. Objects that ``torch.save`` wrote whole refer to their old paths."""

import pkgutil
import sys
from types import ModuleType

# By old module, then by old name: where it is now.
MOVED = {
    "pyutils._batchnorm": {"has_batchnorms": "pyutils:has_batchnorms"},
    "pyutils._conversion": {"as_numpy": "pyutils:as_numpy"},
    "pyutils._derangement": {"gen_derangement": "pyutils:gen_derangement"},
    "pyutils._ema_format": {"AverageFormat": "pyutils.ema._format:AverageFormat"},
    "pyutils._model_tensors": {
        "ModelTensors": "pyutils.ema._model_tensors:ModelTensors",
        "Route": "pyutils.ema._model_tensors:Route",
    },
    "pyutils.checkpoint._checkpointer": {"_Background": "types:SimpleNamespace"},
    "pyutils.dist._group": {
        "get_rank": "pyutils.dist:get_rank",
        "get_world_size": "pyutils.dist:get_world_size",
        "is_enabled": "pyutils.dist:is_enabled",
        "is_main_process": "pyutils.dist:is_main_process",
    },
    "pyutils.ema": {
        "_default_warmup": "pyutils.ema._schedule:default_warmup",
        "_include_all": "pyutils.ema._tracker:include_all",
    },
    "pyutils.oom._errors": {"is_oom_error": "pyutils:is_oom_error"},
}


def install() -> None:
    """Make every old path importable."""
    for old_module, names in MOVED.items():
        module = sys.modules.setdefault(old_module, ModuleType(old_module))
        for name, place in names.items():
            setattr(module, name, pkgutil.resolve_name(place))

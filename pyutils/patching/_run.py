"""``python -m pyutils run``: runs a script as ``python`` would, with the patch on."""

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from pyutils.patching._handle import PatchHandle, patch

USAGE = "usage: python -m pyutils run (SCRIPT | -m MODULE) [ARGUMENT ...]"
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
# What `python -m` calls. The public functions of runpy put the old `__main__` back on return.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def run(arguments: list[str]) -> int:
    """Returns the exit code, unless the script raises ``SystemExit`` or is interrupted."""
    is_module = arguments[:1] == ["-m"]
    if len(arguments) <= is_module or arguments[is_module].startswith("-"):
        wants_help = arguments[:1] in (["-h"], ["--help"])
        print(USAGE, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    name, *rest = arguments[is_module:]
    if not (is_module or os.path.exists(name)):
        print(f"python -m pyutils run: can't open file {name!r}: no such file", file=sys.stderr)
        return 2

    sys.argv[:] = ["-m" if is_module else name, *rest]
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    atexit.register(_print_report, patch(), os.getpid())
    try:
        if is_module:
            _run_as_main(name)
        else:
            _run_path(os.path.join(os.getcwd(), name), main)
    except Exception as error:
        traceback = error.__traceback__
        while traceback is not None and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0


def _run_path(path: str, main: ModuleType) -> None:
    # `python -m` has put the working directory first, unless it was told not to.
    has_first_entry = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        sys.path[:has_first_entry] = [path]
        _run_as_main("__main__", alter_argv=False)
        return
    if has_first_entry:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _print_report(handle: PatchHandle, process: int) -> None:
    rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0")
    if rank in ("0", "-1") and os.getpid() == process:
        print(handle.report(), file=sys.stderr)

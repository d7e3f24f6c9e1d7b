"""The command line. With no command, it checks the installation."""

import argparse
import pickle
import sys
from collections.abc import Sequence

from pyutils import _self_check, _switch, checkpoint, ema, patching


def main(arguments: Sequence[str] = ()) -> int:
    # The script's arguments and errors are its own, so they go through nothing below.
    if list(arguments[:1]) == ["run"]:
        return patching.run(list(arguments[1:]))
    parser = argparse.ArgumentParser("python -m pyutils", description=__doc__)
    parser.set_defaults(run=lambda options: _self_check.run())
    commands = parser.add_subparsers(title="commands")
    commands.add_parser("run", help="run a script, or -m MODULE, on the kernels")
    _switch.add_commands(commands)
    checkpoint.add_commands(commands)
    ema.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (OSError, ValueError, RuntimeError, ImportError, pickle.UnpicklingError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The command line. With no command, it checks the installation."""

import argparse
import pickle
import sys
from collections.abc import Sequence

from pyutils import _self_check, checkpoint, ema


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("python -m pyutils", description=__doc__)
    parser.set_defaults(run=lambda options: _self_check.run())
    commands = parser.add_subparsers(title="commands")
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

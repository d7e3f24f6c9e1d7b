"""Records a release: ``python -m tests.release.record``, run beside a build of that release.

It writes a folder named for the version. A folder that is committed is never written again.
"""

import json
from pathlib import Path

import torch

import pyutils
from tests.release import files, names, objects


def one_entry_a_line(description):
    def section(entries):
        if isinstance(entries, list):
            return json.dumps(entries)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    return "{" + ",\n".join(f'"{k}": {section(v)}' for k, v in description.items()) + "}\n"


def main():
    folder = Path(__file__).with_name(pyutils.__version__)
    folder.mkdir()
    (folder / "names.json").write_text(one_entry_a_line(names.describe()))
    torch.manual_seed(0)
    results = {}
    for name, (make, use) in objects.CASES.items():
        torch.save(make(), folder / f"{name}.pt")
        results[name] = use(torch.load(folder / f"{name}.pt", weights_only=False))
    torch.save(results, folder / "results.pt")
    for name, (write, _) in files.CASES.items():
        (folder / name).mkdir()
        write(folder / name)


if __name__ == "__main__":
    main()

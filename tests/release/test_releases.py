"""What each release offered and stored still works. `record.py` made the folders."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch

import pyutils
from tests.release import files, names, objects

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def recorded(release):
    return json.loads((release / "names.json").read_text())


def breaks(old, new):
    """The parameters through which a call that fits ``old`` could fail or differ in ``new``."""
    current = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    broken = []
    for index, (name, kind, default) in enumerate(old):
        new_index, new_kind, new_default = current.pop(name, (None, None, None))
        reachable = new_kind == kind or (new_kind == POSITIONAL[1] and "VAR" not in kind)
        moved = kind in POSITIONAL and new_index != index
        # A Checkpointer's `...` follows the folder's record, which starts with the old default.
        is_same = default in (None, new_default) or new_default == "Ellipsis"
        if not (reachable and is_same) or moved:
            broken.append(name)
    return broken + [n for n, (_, kind, d) in current.items() if d is None and "VAR" not in kind]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, c=2, d=3, **more: None, []),
        (lambda a, *, c=2: None, ["b"]),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, *, b=1, c=2, d: None, ["b", "d"]),
    ],
)
def test_a_break_is_noticed(new, broken):
    old = names.parameters(lambda a, b=1, *, c=2: None)
    assert breaks(old, names.parameters(new)) == broken


def test_every_call_still_fits(recorded):
    for name, old in recorded["signatures"].items():
        value = pkgutil.resolve_name(name)
        assert old is None or breaks(old, names.parameters(value)) == [], name


def test_a_star_import_gives_no_less(recorded):
    assert set(recorded["star"]) <= set(pyutils.__all__)


def test_documented_ops_keep_their_arguments(recorded):
    for name, schema in recorded["ops"].items():
        current = getattr(torch.ops.pyutils, name).default._schema
        assert current.is_backward_compatible_with(torch._C.parse_schema(schema))


def stored(names, suffix=""):
    paths = (release / f"{name}{suffix}" for release in RELEASES for name in names)
    return [pytest.param(p, id=f"{p.parent.name}-{p.stem}") for p in paths if p.exists()]


def test_the_newest_release_is_recorded_in_full():
    found = {path.stem for path in RELEASES[-1].iterdir()}
    assert found == {"names", "results", *objects.CASES, *files.CASES}


@pytest.mark.parametrize("folder", stored(files.CASES))
def test_stored_files_open_whole(folder, tmp_path):
    if folder.name == "one_file_for_each_rank" and not torch.__version__.startswith("2.14"):
        pytest.skip("it holds torch's own pickle of a DeviceMesh, which only torch 2.14 reads")
    _, check = files.CASES[folder.name]
    check(shutil.copytree(folder, tmp_path / "copy"))


@pytest.mark.parametrize("saved", stored(objects.CASES, ".pt"))
def test_saved_objects_give_the_same_results(saved, backend, tmp_path):
    _, use = objects.CASES[saved.stem]
    expected = torch.load(saved.with_name("results.pt"))[saved.stem]
    torch.save(torch.load(saved, weights_only=False), tmp_path / "again.pt")
    for path in (saved, tmp_path / "again.pt"):
        torch.testing.assert_close(use(torch.load(path, weights_only=False)), expected)


def test_a_saved_loss_module_opens_once_its_class_is_allowed(release):
    with torch.serialization.safe_globals([pyutils.LabelSmoothingCrossEntropy, set]):
        assert torch.load(release / "loss.pt").smoothing == 0.1

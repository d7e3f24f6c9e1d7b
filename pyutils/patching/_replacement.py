"""Replaces one function of a library, if its code is code that we know."""

import ast
import functools
import hashlib
import inspect
import operator
import sys
import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from pyutils.patching._report import ACCELERATED, TOO_SMALL, counts, notes


class Declined(Exception):
    """Leaves a call to the library, before anything has changed. The text goes in the report."""


class Replacement(NamedTuple):
    """``function`` takes the arguments of ``name`` in ``module``, and may raise `Declined`."""

    module: str
    name: str
    function: Callable[..., Any]
    # The `fingerprint` of each version of the library's code that `function` is known to match.
    fingerprints: str
    # What else in the module `function` stands in for.
    covers: tuple[str, ...] = ()
    # If so, `function` takes the library's function first, and returns a result and an outcome.
    calls_library: bool = False
    # Takes the same arguments. It spares the usual small call the cost of an exception.
    is_small: Callable[..., bool] | None = None

    def install(self, module: ModuleType, undo: ExitStack) -> None:
        library = self.module.partition(".")[0]
        label = f"{library} {self.name.removesuffix('.forward').removesuffix('.__call__')}"
        if fingerprint(module, self.name, *self.covers) not in self.fingerprints.split():
            version = getattr(sys.modules[library], "__version__", "this version")
            notes.add(f"{label} was left alone: pyutils does not know its code in {version}.")
            return
        path, _, name = self.name.rpartition(".")
        owner = getattr(module, path) if path else module
        original, is_traced, installed = vars(owner)[name], torch.compiler.is_dynamo_compiling, True
        attempt = functools.partial(self._attempt, label, original)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (
                attempt(args, kwargs)
                if installed and not is_traced()
                else original(*args, **kwargs)
            )

        # TorchScript compiles the original's source, but looks up its names in our globals.
        ours = FunctionType(wrapper.__code__, original.__globals__, closure=wrapper.__closure__)
        setattr(owner, name, functools.update_wrapper(ours, original))

        @undo.callback
        def restore() -> None:
            nonlocal installed
            installed = False
            if vars(owner).get(name) is ours:  # Or someone has wrapped ours in turn.
                setattr(owner, name, original)

    def _attempt(self, label: str, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_small and self.is_small(*args, **kwargs):
            counts[label, TOO_SMALL] += 1
            return original(*args, **kwargs)
        args = [*map(_rereadable, args)]
        kwargs = kwargs and {key: _rereadable(value) for key, value in kwargs.items()}
        try:
            if self.calls_library:
                result, outcome = self.function(original, *args, **kwargs)
            else:
                result, outcome = self.function(*args, **kwargs), ACCELERATED
        except Declined as reason:
            counts[label, str(reason)] += 1
        else:
            counts[label, outcome] += 1
            return result
        return original(*args, **kwargs)


def _rereadable(value: Any) -> Any:
    """The library must still be able to read ``model.parameters()`` after us."""
    return list(value) if hasattr(type(value), "__next__") else value


def fingerprint(module: ModuleType, *names: str) -> str | None:
    """A digest of these functions' code, less comments, docstrings, annotations and layout."""

    def is_not_torchs(wrapper: Any) -> bool:  # Look through `no_grad`, but not through a patch.
        return not wrapper.__globals__["__name__"].startswith("torch.")

    try:
        functions = [operator.attrgetter(name)(module) for name in names]
        return _digest(*(inspect.unwrap(each, stop=is_not_torchs).__code__ for each in functions))
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None


@functools.cache
def _digest(*functions: CodeType) -> str:
    words: list[object] = []
    for function in functions:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        body = tree.body[1:] if ast.get_docstring(tree) else tree.body
        for node in (node for root in (*tree.args.defaults, *body) for node in ast.walk(root)):
            # `ast.dump` would differ from one Python to the next.
            words.append(type(node).__name__)
            words += (v for _, v in ast.iter_fields(node) if isinstance(v, str | int | float))
    return hashlib.sha256(repr(words).encode()).hexdigest()[:8]

"""Replaces one function of a library, if its code is code that we know."""

import ast
import functools
import hashlib
import inspect
import operator
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from pyutils.patching._report import ACCELERATED, counts, notes


class Declined(Exception):
    """Leaves a call to the library, before anything has changed. The text goes in the report."""


class Unaccelerated(NamedTuple):
    """The result of a call that the library's code has already made, and why it had to."""

    result: Any
    reason: str


class Replacement(NamedTuple):
    """``function`` takes the arguments of ``name`` in ``module``, and may raise `Declined`."""

    module: str
    name: str
    function: Callable[..., Any]
    # The `fingerprint` of each version of the library's code that `function` is known to match.
    fingerprints: str
    # What else in the module `function` stands in for.
    covers: tuple[str, ...] = ()
    # Whether `function` takes the library's function first, and may return `Unaccelerated`.
    takes_original: bool = False

    def install(self, module: ModuleType, undo: ExitStack) -> None:
        library = self.module.partition(".")[0]
        label = f"{library} {self.name.removesuffix('.forward').removesuffix('.__call__')}"
        if fingerprint(module, self.name, *self.covers) not in self.fingerprints.split():
            version = getattr(sys.modules[library], "__version__", "this version")
            notes.add(f"{label} was left alone: pyutils does not know its code in {version}.")
            return
        path, _, name = self.name.rpartition(".")
        owner = getattr(module, path) if path else module
        original, function = vars(owner)[name], self.function
        if self.takes_original:
            function = functools.partial(function, original)
        wrapper = _wrap(original, function, label, undo)
        setattr(owner, name, wrapper)

        @undo.callback
        def restore() -> None:
            if vars(owner).get(name) is wrapper:  # Or someone has wrapped ours in turn.
                setattr(owner, name, original)


def fingerprint(module: ModuleType, *names: str) -> str | None:
    """A digest of these functions' code, less comments, docstrings, annotations and layout."""
    try:
        functions = [operator.attrgetter(name)(module) for name in names]
        # Through `torch.no_grad`, but not through someone else's patch.
        functions = [inspect.unwrap(each, stop=lambda f: not _is_torchs(f)) for each in functions]
        return _digest(*(function.__code__ for function in functions))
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


def _is_torchs(function: Any) -> bool:
    return function.__globals__["__name__"].startswith("torch.")


def _wrap(original: Any, function: Callable[..., Any], label: str, undo: ExitStack) -> Any:
    is_traced = torch.compiler.is_dynamo_compiling
    installed = [True]
    undo.callback(installed.clear)

    def attempt(*args: Any, **kwargs: Any) -> Any:
        # Such as `model.parameters()`, which the library must still be able to read after us.
        args = tuple(map(_rereadable, args))
        kwargs = {key: _rereadable(value) for key, value in kwargs.items()}
        try:
            result = function(*args, **kwargs)
        except Declined as declined:
            counts[label, str(declined)] += 1
        else:
            result, reason = result if type(result) is Unaccelerated else (result, ACCELERATED)
            counts[label, reason] += 1
            return result
        return original(*args, **kwargs)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (original if is_traced() or not installed else attempt)(*args, **kwargs)

    # TorchScript compiles the original's source, but looks up its names in our globals.
    in_library = FunctionType(wrapper.__code__, original.__globals__, closure=wrapper.__closure__)
    return functools.update_wrapper(in_library, original)


def _rereadable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value

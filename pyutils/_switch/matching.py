"""Decides which definitions of a module pyutils can replace."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import pyutils

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef

# Projects use these names for many things. Only the one that we replace has this parameter.
_TELLTALE_PARAMETERS = {"collate_fn": "ignore_lists", "load_checkpoint": "load_best"}
# These began here, so another definition of that name is another thing.
_OUR_OWN = {
    *("Checkpointer", "JsonLog", "PackCollator", "PadCollator", "PostHocEMA", "TokenBatchSampler"),
    *("TokenLoader", "distillation_loss", "ema_update_", "export_weights", "find_batch_size"),
    *("fuse_loss", "linear_distillation_loss", "linear_token_stats", "token_stats"),
}
_USUAL_DECORATIONS = {"object", "Module", "no_grad()", "inference_mode()"}


def choose_replaceable(module: ast.Module) -> tuple[list[Definition], list[str]]:
    """Return the definitions to delete, and a line for each that stays or differs in a default."""
    found = [n for n in module.body if isinstance(n, Definition) and n.name in pyutils.__all__]
    defaults: dict[str, list[str]] = {node.name: [] for node in found}
    kept = {}
    for node in found:
        if obstacle := next(_obstacles(node, defaults[node.name]), None):
            kept[node.name] = obstacle
    # Ours would call our own version of whatever stays.
    while dependents := {
        node.name: f"it uses your {min(used)}"
        for node in found
        if node.name not in kept and (used := names_used(node) & kept.keys())
    }:
        kept |= dependents
    notes = [f"Kept {name}: {reason}." for name, reason in kept.items()]
    notes += [note for name, lines in defaults.items() if name not in kept for note in lines]
    return [node for node in found if node.name not in kept], notes


def names_used(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _obstacles(node: Definition, defaults: list[str]) -> Iterator[str]:
    ours = getattr(pyutils, node.name)
    telltale = _TELLTALE_PARAMETERS.get(node.name)
    parameters = {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
    if node.name in _OUR_OWN or (telltale and telltale not in parameters) or not callable(ours):
        yield "pyutils means something else by that name"
    for extra in map(ast.unparse, [*node.decorator_list, *getattr(node, "bases", ())]):
        if extra.rpartition(".")[2] not in _USUAL_DECORATIONS:
            yield f"it builds on {extra}"
    if not isinstance(node, ast.ClassDef):
        yield from _parameter_obstacles(node, ours, node.name, defaults)
        return
    if not isinstance(ours, type):
        yield "pyutils has a function of that name"
        return
    ancestors = [kind for kind in ours.__mro__ if kind.__module__.startswith("pyutils")]
    code = (f.__code__ for k in ancestors for f in vars(k).values() if inspect.isfunction(f))
    # What `__init__` sets on an instance is not on the class.
    attributes = {n for c in code if c.co_name in ("__init__", "reset") for n in c.co_names}
    if missing := sorted(_members(node) - attributes - set(dir(ours))):
        yield f"ours has no {', '.join(missing)}"
    for method in node.body:
        if isinstance(method, Function) and inspect.isfunction(
            own := getattr(ours, method.name, None)
        ):
            yield from _parameter_obstacles(method, own, f"{node.name}.{method.name}", defaults)


def _members(node: ast.ClassDef) -> set[str]:
    members = {child.name for child in node.body if isinstance(child, Definition)}
    for statement in node.body:
        for child in ast.walk(statement):
            if not isinstance(getattr(child, "ctx", None), ast.Store):
                continue
            if isinstance(child, ast.Attribute) and ast.unparse(child.value) == "self":
                members.add(child.attr)
            elif isinstance(child, ast.Name) and not isinstance(statement, Definition):
                members.add(child.id)
    return members


def _parameter_obstacles(node: Function, ours: Any, name: str, notes: list[str]) -> Iterator[str]:
    """Yield why a call that fits ``node`` may not fit ``ours``, and note unequal defaults."""
    own, theirs = inspect.signature(ours).parameters, node.args
    positional = [argument.arg for argument in theirs.posonlyargs + theirs.args]
    defaults = dict(zip(reversed(positional), reversed(theirs.defaults), strict=False))
    keywords = [argument.arg for argument in theirs.kwonlyargs]
    defaults |= {k: d for k, d in zip(keywords, theirs.kw_defaults, strict=True) if d}
    kinds = {parameter.kind for parameter in own.values()}
    missing = [parameter for parameter in positional + keywords if parameter not in own]
    missing += ["*args"] * bool(theirs.vararg and inspect.Parameter.VAR_POSITIONAL not in kinds)
    missing += ["**kwargs"] * bool(theirs.kwarg and inspect.Parameter.VAR_KEYWORD not in kinds)
    if missing:
        yield f"our {name} takes no {', '.join(missing)}"
    in_order = [p.name for p in own.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if in_order[: len(positional)] != positional:
        yield f"our {name} takes its arguments in another order"
    for key, parameter in own.items():
        if parameter.default is parameter.empty:
            optional = key in defaults or key not in positional + keywords
            if optional and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                yield f"our {name} needs {key}"
        elif key in defaults and (text := ast.unparse(defaults[key])) != repr(parameter.default):
            notes.append(f"In {name}, {key} will default to {parameter.default!r}, not {text}.")

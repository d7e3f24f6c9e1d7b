"""Describes the package's public names and signatures as JSON."""

import inspect

import torch

import pyutils


def parameters(function):
    """Each parameter as ``[name, kind, default]``. A required one has the default None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def public_objects():
    """What ``pyutils`` and ``pyutils.dist`` export, by dotted name."""
    at_top = {n: v for n, v in vars(pyutils).items() if not (n[0] == "_" or inspect.ismodule(v))}
    return {f"pyutils.{name}": value for name, value in at_top.items()} | {
        f"pyutils.dist.{name}": getattr(pyutils.dist, name) for name in pyutils.dist.__all__
    }


def signatures():
    described = {}
    for name, value in public_objects().items():
        is_error = isinstance(value, type) and issubclass(value, Exception)
        described[name] = parameters(value) if callable(value) and not is_error else None
        ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("pyutils")]
        for key in sorted({key for c in ours for key in vars(c) if not key.startswith("_")}):
            member = getattr(value, key)
            described[f"{name}.{key}"] = parameters(member) if callable(member) else None
    return described


def describe():
    return {
        "star": sorted(pyutils.__all__),
        "signatures": signatures(),
        "ops": {"pad": str(torch.ops.pyutils.pad.default._schema)},
    }

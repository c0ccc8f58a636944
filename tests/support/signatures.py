"""The signatures of packages that need a GPU, read from the wheels that `make test` fetches."""

import __future__

import ast
import inspect
import sys
import zipfile
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import torch

FOLDER = Path(sys.prefix) / "signatures"
DISTRIBUTIONS = {"flashinfer": "flashinfer_python", "sgl_kernel": "sglang_kernel"}


def wheels(package):
    return sorted(FOLDER.glob(f"{DISTRIBUTIONS[package]}-*.whl"))


def bind(module, name, /, *arguments, **keywords):
    """A call's arguments by name, with the newest release's defaults. A TypeError if any release would refuse it."""
    for wheel in wheels(module.partition(".")[0]):
        try:
            bound = _signature(wheel, module, name).bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{name} of {wheel.name}: {error}") from None
    bound.apply_defaults()
    return bound.arguments


@cache
def definitions(module, *names):
    """For each release, these functions by name, without their decorators. They may use only torch and one another."""
    releases = []
    for wheel in wheels(module.partition(".")[0]):
        nodes = [_find(wheel, module, name) for name in names]
        for node in nodes:
            node.decorator_list = []
        releases.append({"torch": torch})
        exec(compile(ast.Module(nodes, []), wheel.name, "exec", __future__.annotations.compiler_flag), releases[-1])
    return releases


@cache
def _signature(wheel, module, name):
    outer, _, method = name.partition(".")
    node = _find(wheel, module, outer)
    assert node, f"{module} of {wheel.name} has no {outer}"
    if method:
        node = [part for part in node.body if isinstance(part, ast.FunctionDef) and part.name == method][-1]
    spec, kinds = node.args, inspect.Parameter
    defaults = [None] * (len(spec.args) - len(spec.defaults)) + spec.defaults
    return inspect.Signature(
        [  # without *args and **kwargs, which would hide a wrong name
            kinds(argument.arg, kind, default=kinds.empty if default is None else ast.literal_eval(default))
            for kind, pairs in (
                (kinds.POSITIONAL_OR_KEYWORD, zip(spec.args, defaults, strict=True)),
                (kinds.KEYWORD_ONLY, zip(spec.kwonlyargs, spec.kw_defaults, strict=True)),
            )
            for argument, default in pairs
        ]
    )


def _find(wheel, module, name):
    """The definition that `from module import name` gets."""
    body, package = _parse(wheel, module)
    for node in reversed(body):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level and {name, "*"} & {alias.name for alias in node.names}:
            source = resolve_name("." * node.level + (node.module or ""), package)
            if found := _find(wheel, source, name):
                return found
    return None


@cache
def _parse(wheel, module):
    path = module.replace(".", "/")
    with zipfile.ZipFile(wheel) as files:
        if f"{path}.py" in files.namelist():
            return ast.parse(files.read(f"{path}.py")).body, module.rpartition(".")[0]
        return ast.parse(files.read(f"{path}/__init__.py")).body, module

"""What the tests know of each model family, gathered from the files of this folder."""

import importlib
import pkgutil

MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


def gathered(table):
    return {name: entry for module in MODULES for name, entry in vars(module).get(table, {}).items()}


CASES = gathered("CASES")
"""Small configs for `save_tiny`, as {case: (family, changes)}.

The first case of a family is named by its model_type, and splits over 1, 2 and 4 tensor-parallel ranks.
"""

COMPONENTS = gathered("COMPONENTS")
"""The cases that go through a cluster, each with the names of the kinds of state that must cross."""

REAL_SHAPES = gathered("REAL_SHAPES")
"""Configs with the sizes of published models and a layer of each kind, as {model: (family, changes)}."""

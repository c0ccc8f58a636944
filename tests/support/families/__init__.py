"""Small configs for `save_tiny`, as {case: (family, changes)}.

The first case of a family is named by its model_type, and splits over 1, 2 and 4 tensor-parallel ranks.
"""

import importlib
import pkgutil

CASES = {
    name: case
    for module in pkgutil.iter_modules(__path__)
    for name, case in importlib.import_module(f"{__name__}.{module.name}").CASES.items()
}

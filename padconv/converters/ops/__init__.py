"""One module for each family of operators, holding both directions. Importing this package fills the tables."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

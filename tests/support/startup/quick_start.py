"""Importing this spares a short process much of what its libraries cost, and leaves Cumulus as it is."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

_EXTRAS = ("matplotlib", "scipy", "transformers")


class _PlainMetrics:
    """Lightning imports TorchMetrics, which imports these extras, for plots, audio and text, if it finds them."""

    def find_spec(self, name, path, target=None):
        if name != "torchmetrics" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_without_extras(module):
            from lightning_utilities.core import imports

            has_package, is_met = imports.package_available, imports.RequirementCache.__bool__
            imports.package_available = lambda package: package not in _EXTRAS and has_package(package)
            imports.RequirementCache.__bool__ = lambda it: not str(it.requirement).startswith(_EXTRAS) and is_met(it)
            try:
                execute(module)
            finally:
                imports.package_available, imports.RequirementCache.__bool__ = has_package, is_met

        spec.loader.exec_module = execute_without_extras
        return spec


sys.meta_path.insert(0, _PlainMetrics())

# PyTorch, Lightning and MLflow make a million objects that never become garbage. The collector would walk them again
# and again during the import, and take them apart at the exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

"""Python imports this at startup under `run`. It gives the device values once torch is imported."""

import os
import sys
from importlib.machinery import PathFinder


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_with_values(module):
                load(module)
                from mockcuda import values

                values.install()

            spec.loader.exec_module = load_with_values
        return spec


if os.environ.get("MOCK_CUDA_VALUES") == "1":
    sys.meta_path.insert(0, AfterTorch())

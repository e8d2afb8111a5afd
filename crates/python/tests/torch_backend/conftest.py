import importlib.util

import pytest


class _WithoutTorch(pytest.Module):
    def collect(self):
        pytest.skip(f"{self.name} needs torch", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if importlib.util.find_spec("torch") is None:
        return _WithoutTorch.from_parent(parent, path=module_path)
    return None

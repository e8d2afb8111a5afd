"""Frameworks train to the losses that they reach on Gloo."""

import importlib.util
from pathlib import Path

import pytest
import torch
from test_torch_training import under_torchrun


def test_lightning_and_the_trainer_of_hugging_face():
    for package in ["accelerate", "lightning", "transformers"]:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"it needs {package}")
    script = Path(__file__).with_name("torch_frameworks.py")
    ours, gloos = (under_torchrun(script, backend) for backend in ["allfold", "gloo"])
    torch.testing.assert_close(ours, gloos, rtol=1e-5, atol=0)
    for losses in ours[0].values():
        assert len(losses) == 8 and losses[-1] < losses[0]

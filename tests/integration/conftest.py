"""Fixtures that the PyTorch tests share. The other tests here also run without PyTorch."""

import pytest


@pytest.fixture
def reset_compiler():
    pytest.importorskip("torch").compiler.reset()


@pytest.fixture
def override():
    import torch

    from isorand.torch import override_random_ops

    with override_random_ops():
        torch.manual_seed(0)
        yield

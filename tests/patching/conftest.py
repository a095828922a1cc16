import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _served_exactly(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # So that no test passes on the model's own code unless it expects to.
    warnings.filterwarnings("error", "surekern")

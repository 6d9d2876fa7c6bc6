import warnings

import pytest
import torch


@pytest.fixture
def distributed_checkpoint():
    api = pytest.importorskip("torch.distributed.checkpoint.state_dict")
    if not hasattr(api, "get_optimizer_state_dict") or torch.__version__ < "2.5":
        pytest.skip("needs PyTorch 2.5")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(torch.distributed is|TypedStorage)")
        yield api

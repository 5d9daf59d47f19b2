import pytest
import torch

from stapes.ops.select import share_threads
from stapes.utils.native import native_kernels


@pytest.fixture(params=list(native_kernels()))
def kernels(request):
    """Each instruction set that this machine has."""
    share_threads()
    return native_kernels()[request.param]


@pytest.fixture(autouse=True)
def seeded_with_threads_restored():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Beside other test processes, OpenMP's threads wait on each other for milliseconds a call."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

"""Data-parallel training under torchrun, with a short last batch."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(16, 32), torch.nn.Linear(32, 1)
        self.norm = torch.nn.BatchNorm1d(32)

    def forward(self, x):
        return self.head(self.norm(self.hidden(x)).relu())


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(60, 16), torch.randn(60, 1))
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    model = torch.compile(DistributedDataParallel(Net()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    dist.destroy_process_group()


main()

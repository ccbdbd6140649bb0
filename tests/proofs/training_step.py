"""One training step on the installed package, against stock PyTorch. It prints what it used."""

import copy

import torch
from torch import nn

import torch_dnnl_norm as dn

torch.manual_seed(0)
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.LocalResponseNorm(3)
stock = nn.Sequential(*layers).double()
ours = dn.convert(copy.deepcopy(stock))
x = torch.randn(8, 3, 40, 40, dtype=torch.float64)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    for model in stock, ours:
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
torch.testing.assert_close(ours.state_dict(), stock.state_dict())
assert any(event.name.startswith("dnnl_norm::") for event in profile.events())
print(dn.__file__, dn.info())

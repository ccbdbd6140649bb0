"""Pads the same sequences to several lengths. Stock's result changes, and a masked one does not."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_dnnl_norm as dn


def main() -> None:
    torch.manual_seed(0)
    lengths = [50, 80, 100]
    sequences = [torch.randn(8, length) + 3 for length in lengths]
    for padded in (100, 200, 400):
        x = torch.stack([F.pad(each, (0, padded - each.size(1))) for each in sequences])
        mask = torch.arange(padded) < torch.tensor(lengths).unsqueeze(1)
        stock, ours = nn.BatchNorm1d(8)(x), dn.BatchNorm1d(8)(x, mask=mask)
        print(f"padded to {padded}: stock {stock[0, 0, 0]:+.4f}, masked {ours[0, 0, 0]:+.4f}")


if __name__ == "__main__":
    main()

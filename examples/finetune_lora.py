"""Fine-tunes a pretrained GPT-2 with LoRA, on stock PyTorch and then under recompute.

    python examples/finetune_lora.py [--model distilbert/distilgpt2] [--steps 10]

It learns the style of Python's own documentation, which comes with Python. Needs transformers and
peft, and downloads the model on first use.
"""

import argparse
import contextlib
import statistics
import time
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from measuring import in_new_process, watch_memory
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import torch_dnnl_norm as dn


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # The median step.
    mib: float  # How far the process grew while it trained.


def batches(args: argparse.Namespace) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(args.model)(" ".join(topics.values())).input_ids
    rows = torch.tensor(tokens).unfold(0, args.tokens, args.tokens)
    return rows[torch.randint(len(rows), (args.steps, args.batch))]


def train(args: argparse.Namespace, recomputes: bool) -> Run:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    data, model = batches(args), AutoModelForCausalLM.from_pretrained(args.model)
    # GPT-2 stores its weights transposed.
    lora = LoraConfig(target_modules="all-linear", lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(model, lora).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def step(tokens: torch.Tensor) -> float:
        with dn.recompute() if recomputes else contextlib.nullcontext():  # The only change.
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step(data[0, :1, :8])  # So that the weights are in memory, and the optimizer's state exists.
    grown, losses, seconds = watch_memory(), [], []
    for tokens in data:
        began = time.perf_counter()
        losses.append(step(tokens))
        seconds.append(time.perf_counter() - began)
    return Run(losses, statistics.median(seconds), grown())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    stock, ours = (in_new_process(train, args, recomputes) for recomputes in (False, True))
    for name, run in ("stock", stock), ("recompute", ours):
        print(f"{name:>9}: losses", *(f"{loss:.3f}" for loss in run.losses))
        print(
            f"{'':>9}  {run.seconds:.2f} s per step ({run.seconds / stock.seconds:.2f} of stock's),"
            f" process memory {run.mib:.0f} MiB ({run.mib / stock.mib:.2f} of stock's)"
        )
    print("The losses are", "the same bits." if ours.losses == stock.losses else "different.")


if __name__ == "__main__":
    main()

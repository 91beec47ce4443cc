"""Train a small character-level language model with DistributedDataParallel on 2 ranks.

    python examples/char_lm.py [TEXT_FILE]      # by default, the help topics that ship with Python
    python examples/char_lm.py --torch          # the same launch through torch's spawn, which fails

The training function is local, and the loader and the schedule hold lambdas. The rate, the seed and the log are set in
main(), and reach the ranks and their workers with no option.
"""

import argparse
import logging
import pydoc_data.topics
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import spawnsafe

RANKS, CONTEXT, BATCH = 2, 8, 128
CONFIG = {"rate": 1e-3}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a character-level language model on 2 ranks.")
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="a file for each rank's losses")
    parser.add_argument("--torch", action="store_true", help="launch with torch's own spawn")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(pydoc_data.topics.topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"can't read {options.text}: {error}")
    if len(text) < CONTEXT + RANKS or options.steps < 1:
        parser.error(f"training needs at least {CONTEXT + RANKS} characters and one step")
    CONFIG["rate"] = options.rate
    torch.manual_seed(options.seed)
    if options.log:
        logging.basicConfig(filename=options.log, filemode="w", level=logging.INFO, format="%(message)s")

    alphabet = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([alphabet[character] for character in text])
    # The ranks write here, and this process reads: tensors are shared, also inside a closure.
    losses = torch.zeros(RANKS, options.steps)
    final_weights = nn.utils.parameters_to_vector(build_model(len(alphabet)).parameters()).detach().repeat(RANKS, 1)
    device = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"

    def train(rank: int) -> None:
        model = nn.parallel.DistributedDataParallel(build_model(len(alphabet)).to(device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=CONFIG["rate"])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / options.steps)
        starts = torch.randint(len(tokens) - CONTEXT, (RANKS * BATCH * options.steps,)).tolist()
        loader = DataLoader(
            starts,
            BATCH,
            sampler=DistributedSampler(starts),
            num_workers=1,
            collate_fn=lambda batch: tokens[torch.tensor(batch)[:, None] + torch.arange(CONTEXT + 1)],
        )
        for step, windows in enumerate(loader):
            windows = windows.to(device)
            loss = nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses[rank, step] = loss.item()
            logging.info("rank %d step %d loss %.6f", rank, step, loss.item())
            if rank == 0 and step % 50 == 0:
                print(f"step {step:4}  loss {loss.item():.2f}", flush=True)
        final_weights[rank] = nn.utils.parameters_to_vector(model.parameters()).detach()

    if options.torch:
        torch.multiprocessing.spawn(train, nprocs=RANKS)
    else:  # with `backend`, each rank starts inside a process group, with its own device selected
        spawnsafe.spawn(train, nprocs=RANKS, backend="auto" if device == "cuda" else "gloo")
    print(f"loss went from {losses[:, 0].mean():.2f} to {losses[:, -10:].mean():.2f}")
    print(f"the ranks' weights are {'equal' if torch.equal(*final_weights) else 'DIFFERENT'}")


def build_model(alphabet_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(alphabet_size, 16),
        nn.Flatten(),
        nn.Linear(16 * CONTEXT, 128),
        nn.GELU(),
        nn.Linear(128, alphabet_size),
    )


if __name__ == "__main__":
    main()

"""Trains a small PyTorch model. Stop it however you like; run it again, and it goes on exactly.

python examples/train_pytorch.py runs/pytorch
"""

import argparse

import torch

import ckptstore


def train(directory: str, steps: int) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(1024, 16)
    targets = inputs.sum(dim=1, keepdim=True).div(4).sin()
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "random": ckptstore.RandomState(),  # dropout and the choice of batches draw from it
    }

    with ckptstore.Preemption() as preemption, ckptstore.Store(directory, keep_last=3) as store:
        resumed = store.restore(state)  # fills the objects in place
        done = resumed.step if resumed else 0
        print(f"starting after step {done}", flush=True)

        for step in range(done + 1, steps + 1):
            batch = torch.randint(len(inputs), (32,))
            loss = torch.nn.functional.mse_loss(model(inputs[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

            stopping = preemption.requested  # read once: SIGTERM may come at any moment
            if step % 50 == 0 or step == steps or stopping:
                store.save_async(step, state, metrics={"loss": loss})
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
            if stopping:
                print(f"preempted after step {step}", flush=True)
                break  # leaving the `with` block waits for the save


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small PyTorch model, resumably.")
    parser.add_argument("directory", help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    train(arguments.directory, arguments.steps)

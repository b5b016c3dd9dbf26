"""Trains with PopTorch, saving in the background. Run it again, and it carries on.

python examples/poptorch_training.py runs/poptorch --steps 40
"""

import argparse

import poptorch
import torch

import ckptstore
from ckptstore.adapters.poptorch import Anchors, Executable, load_executable


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = torch.nn.Linear(4, 16)
        self.dropout = torch.nn.Dropout(0.1)
        self.fc2 = torch.nn.Linear(16, 1)

    def forward(self, x, target):
        prediction = self.fc2(self.dropout(self.fc1(x).relu()))
        return prediction, torch.nn.functional.mse_loss(prediction, target)


def batch(step):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    return x, x.sum(dim=1, keepdim=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Regressor()
    options = poptorch.Options().useIpuModel(not poptorch.ipuHardwareIsAvailable()).randomSeed(0)
    options.anchorTensor("fc2_gradient", "Gradient___fc2.weight")
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01)
    executor = poptorch.trainingModel(model, options, optimizer)
    state = {
        "model": executor,
        "optimizer": optimizer,
        "anchors": Anchors(executor),
        "executable": Executable(executor),
    }

    with ckptstore.Store(arguments.directory, keep_last=2) as store:
        resumed = store.restore(state)
        if resumed:
            load_executable(store.path(resumed.step), executor)
            print(f"Resumed from step {resumed.step}")
        for step in range(resumed.step + 1 if resumed else 1, arguments.steps + 1):
            _, loss = executor(*batch(step))
            if step % 10 == 0:
                store.save_async(step, state, metrics={"loss": loss})
                print(f"Step {step}: loss {loss.item():.6f}")

    # From here on, nothing needs the SDK.
    if store.steps():
        on_cpu = Regressor().eval()
        on_cpu.load_state_dict(store.load(select="model")["model"])
        print(f"Loss on the CPU: {on_cpu(*batch(0))[1].item():.6f}")


if __name__ == "__main__":
    main()

"""FSDP2 training that resumes after any interruption, on any number of ranks.

torchrun --standalone --nproc-per-node 4 examples/train_fsdp.py DIRECTORY_OR_URL [STEPS]
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ckptstore

directory = sys.argv[1]
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 100

dist.init_process_group("gloo")  # on GPUs: "nccl", and a "cuda" mesh
mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())

state = {
    "model": model,
    "optimizer": optimizer,
    "random": ckptstore.PerRank(ckptstore.RandomState(), optional=True),
}
with ckptstore.Store(directory, keep_last=3, group=dist.group.WORLD) as store:
    resumed = store.restore(state)
    for step in range(resumed.step + 1 if resumed else 1, steps + 1):
        batch = torch.randn(32, 16)
        optimizer.zero_grad()
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            store.save_async(step, state, metrics={"loss": loss})
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()

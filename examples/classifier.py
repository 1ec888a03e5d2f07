"""A small DDP job with a fault that you can switch on. It knows nothing of torchx_prof.

Each rank reads its own shard of the data, from a local cache where it can. The faults strike rank 1:

  slow       its shard is not in the cache, so it downloads every sample
  slowdown   its cache holds only the first 300 batches
  hang       in step 100 it waits for a lock on the cache that nobody will release
"""

from __future__ import annotations

import argparse
import os
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH, FEATURES, CLASSES = 32, 256, 10


class Shard(Dataset):
    def __init__(self, steps: int, fault: str | None) -> None:
        self.size = steps * BATCH
        self.cached = {"slow": 0, "slowdown": 300 * BATCH}.get(fault, self.size)
        self.locked_from = 100 * BATCH if fault == "hang" else self.size
        self.unlocked = threading.Event()
        self.samples = torch.randn(4096, FEATURES)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        sample = self.read_cache(index) if index < self.cached else self.download(index)
        return sample, int(sample[:CLASSES].argmax())

    def read_cache(self, index: int) -> torch.Tensor:
        if index >= self.locked_from:
            self.unlocked.wait()  # stands for a lock that a dead process left behind
        return self.samples[index % len(self.samples)]

    def download(self, index: int) -> torch.Tensor:
        time.sleep(0.005)  # stands for a round trip to remote storage
        return self.samples[index % len(self.samples)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fault", choices=["slow", "slowdown", "hang"], help="default: none")
    parser.add_argument("--iterations", type=int, default=30)
    args = parser.parse_args()

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(rank)
    loader = DataLoader(Shard(args.iterations, args.fault if rank == 1 else None), batch_size=BATCH)
    layers = nn.Sequential(
        nn.Linear(FEATURES, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, CLASSES)
    )
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (samples, labels) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(samples.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % 100 == 0 or step == len(loader) - 1):
            print(f"step {step}: loss {loss.item():.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

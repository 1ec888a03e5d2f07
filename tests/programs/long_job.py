"""A DDP job that runs for long, with one fault or none and no annotations. Its work is sleep.

Arguments are settings like `slow=1:300:0.05`. Times are in seconds. It ends after `steps`, or once the file
that `stop` names exists. Rank 0 prints a digest of every loss.
"""

import hashlib
import os
import random
import sys
import time

import torch
import torch.distributed as dist

SETTINGS = {"steps": "1000000", "work": "0.02", "jitter": "0", "seed": "0", "load": "0:0"}
# rank:first step:time, rank:period:time, rank:bytes a step; then period:time, twice
SETTINGS |= {"slow": "0:0:0", "pause": "0:1:0", "leak": "0:0", "checkpoint": "0:0", "evaluate": "0:0"}
SETTINGS |= dict(word.split("=") for word in sys.argv[1:])
dist.init_process_group("gloo")
torch.set_num_threads(1)
RANK = dist.get_rank()
torch.manual_seed(RANK)
noise, kept = random.Random(f"{SETTINGS['seed']} {RANK}"), []


def setting(name):
    return [float(part) for part in SETTINGS[name].split(":")]


def own(name):
    """The setting's values on its rank, and zeros on the others."""
    rank, *values = setting(name)
    return values if rank == RANK else [0] * len(values)


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(own("load")[0])
            yield torch.randn(8)


class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(setting("work")[0] * noise.lognormvariate(0, setting("jitter")[0]))
        return super().forward(x)


def augment(step):
    first, seconds = own("slow")
    if seconds and step >= first:
        time.sleep(seconds)  # the slow line


def upload_metrics(step):
    period, seconds = own("pause")
    if seconds and step % period == 0:
        time.sleep(seconds)  # the pause


def is_due(name, step):
    period = setting(name)[0]
    return period and step % period == period - 1


def write_state():
    if RANK == 0:
        torch.save(model.state_dict(), f"checkpoint.{os.getpid()}.pt")
        time.sleep(setting("checkpoint")[1])
    dist.barrier()


def measure_accuracy():
    model.eval()
    with torch.no_grad():
        for _ in range(int(setting("evaluate")[1] / setting("work")[0])):
            model.module(torch.ones(8))
    model.train()


model = torch.nn.parallel.DistributedDataParallel(Model(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
losses = hashlib.sha256()
for step, batch in zip(range(int(setting("steps")[0])), torch.utils.data.DataLoader(Samples()), strict=False):
    augment(step)
    upload_metrics(step)
    kept.append(b"x" * int(own("leak")[0]))
    loss = (model(batch) * random.Random(step).random()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.update(loss.item().hex().encode())
    if is_due("checkpoint", step):
        write_state()
    if is_due("evaluate", step):
        measure_accuracy()
    if step % 10 == 9 and "stop" in SETTINGS:
        dist.broadcast(stop := torch.tensor(float(os.path.exists(SETTINGS["stop"]))), 0)
        if stop:
            break
if RANK == 0:
    print(f"losses {losses.hexdigest()}", flush=True)
dist.destroy_process_group()

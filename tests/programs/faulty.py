"""A DDP job that meets a fault in step 5, once all ranks have finished step 4."""

import argparse
import os
import pathlib
import signal
import subprocess
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("fault", choices=["deadlock", "pause", "exit", "raise", "kill", "handler"])
parser.add_argument("--early-child", action="store_true", help="start one before the agent can shield it")
args = parser.parse_args()
early_child = args.early_child and subprocess.Popen(["sleep", "3600"])

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("gloo")
rank, size, attempt = dist.get_rank(), dist.get_world_size(), os.environ.get("SLURM_RESTART_COUNT", "0")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
stray = subprocess.Popen(["sleep", "3600"], start_new_session=True)


def checkpoint(number, frame):
    with open(f"checkpoint.{rank}", "a") as file:
        print(signal.Signals(number).name, file=file)
    if number == signal.SIGTERM:
        time.sleep(1)
        sys.exit(7)


if args.fault == "handler":
    signal.signal(signal.SIGTERM, checkpoint)
    signal.signal(signal.SIGUSR1, checkpoint)


def meet_fault():
    dist.barrier()
    pathlib.Path(f"reached.{rank}").touch()
    if args.fault in ("pause", "handler"):
        while not os.path.exists("go"):
            time.sleep(0.05)
    elif args.fault == "deadlock":
        # Blocked in C++, where no Python handler runs.
        dist.recv(torch.zeros(1), (rank + 1) % size)
    elif rank == 1 and args.fault == "exit":
        sys.exit(3)
    elif rank == 1 and args.fault == "raise":
        raise ZeroDivisionError("in the window")
    elif rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


for step in range(10):
    if step == 5 and attempt == "0":
        meet_fault()
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
pathlib.Path(f"trained.{rank}").touch()

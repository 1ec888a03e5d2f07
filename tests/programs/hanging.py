"""A DDP job that hangs or dies. Each argument is `fault:rank:step`, where step -1 is before it joins.

The rank leaves its process id in `FAULT.planted`. SIGALRM ends its sleep, and a write to the FIFO `release`
ends the wait of `gil` and `loader`. STEPS is the number of steps, and TIMEOUT the collectives' in seconds.
"""

import contextlib
import ctypes
import datetime
import faulthandler
import os
import pathlib
import signal
import sys
import time

RANK = int(os.environ["RANK"])
FAULTS = [word.split(":") for word in sys.argv[1:]]


def is_due(fault, step):
    if due := [fault, str(RANK), str(step)] in FAULTS:
        pathlib.Path(f"{fault}.planted").write_text(str(os.getpid()))
    return due


def wake(*_):
    raise InterruptedError


def sleep_for_ever():
    with contextlib.suppress(InterruptedError):
        time.sleep(10**6)  # asleep


def hold_the_gil():
    fifo = os.open("release", os.O_RDWR)
    assert ctypes.PyDLL(None).read(fifo, ctypes.create_string_buffer(1), 1) == 1  # holding


def misbehave(step):
    if is_due("sleep", step) or is_due("absent", step):
        sleep_for_ever()
    if is_due("gil", step):
        hold_the_gil()
    if is_due("stop", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    if is_due("leave", step):
        sys.exit(0)
    if is_due("raise", step):
        secret = "hunter2"
        raise ValueError(f"a bad batch of {len(secret)}\nand more")  # raising


# The program's own, which must stay as they are.
signal.signal(signal.SIGALRM, wake)
faulthandler.register(signal.SIGUSR2)
faulthandler.dump_traceback_later(3000)
if is_due("absent", -1):
    sleep_for_ever()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return int(os.environ.get("STEPS", 60))

    def __getitem__(self, index):
        if is_due("loader", index):
            os.read(os.open("release", os.O_RDWR), 1)  # loading
        return torch.ones(8)


torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 1800))))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
workers = any(fault[:2] == ["loader", str(RANK)] for fault in FAULTS)
try:
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=workers)):
        misbehave(step)
        time.sleep(0.02)
        model(batch).sum().backward()  # backward
        if not is_due("skip", step):
            dist.all_reduce(torch.ones(3))  # the loss
        dist.barrier()  # the barrier
        optimizer.step()
finally:
    # The peers fail at this, before the cause has exited.
    dist.destroy_process_group()

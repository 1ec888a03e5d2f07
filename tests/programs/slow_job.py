"""A job on CPUs with one fault or none, and no annotations. Its work is sleep, so a busy host changes little.

Arguments: the kind of job, then settings like `load=0,0.2`. A list has a value for each rank, in seconds.
It prints the time of each step.
"""

import json
import sys
import time

import torch
import torch.distributed as dist

SETTINGS = {"steps": "12", "load": "0", "work": "0.03", "pause": "0", "log": "0", "micro_batches": "4"}
SETTINGS |= dict(word.split("=") for word in sys.argv[2:])
dist.init_process_group("gloo")
torch.set_num_threads(1)
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def setting(name):
    values = SETTINGS[name].split(",")
    return float(values[RANK % len(values)])


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(setting("load"))
        return torch.ones(8)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(setting("work"))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(2 * setting("work"))
        return grad


class Model(torch.nn.Linear):
    def forward(self, x):
        return Work.apply(super().forward(x))


def write_checkpoint():
    time.sleep(setting("pause"))


def write_log():
    time.sleep(setting("log"))


def data_parallel(model):
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    batches = iter(torch.utils.data.DataLoader(Samples()))
    return lambda: wrapped(next(batches)).sum().backward()


def pipeline(model):
    from torch.distributed import pipelining

    count = int(setting("micro_batches"))
    stage = pipelining.PipelineStage(model, RANK, SIZE, torch.device("cpu"))
    kind = pipelining.ScheduleGPipe if sys.argv[1] == "gpipe" else pipelining.Schedule1F1B
    schedule, batch = kind(stage, count, loss_fn=torch.nn.MSELoss()), torch.ones(count, 8)

    def step():
        schedule.step(*[batch] * (RANK == 0), **({"target": batch} if RANK == SIZE - 1 else {}))
        dist.all_reduce(model.weight.grad.norm())

    return step


model = Model(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
run_step = (data_parallel if sys.argv[1] == "ddp" else pipeline)(model)
ends = []
for step in range(int(setting("steps"))):
    if step % 10 == 0:
        write_checkpoint()
    write_log()
    run_step()
    optimizer.step()
    optimizer.zero_grad()
    ends.append(time.perf_counter())
if RANK == 0:
    print(json.dumps({"ends": ends}), flush=True)
dist.destroy_process_group()

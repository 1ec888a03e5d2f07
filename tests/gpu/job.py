"""Two DDP ranks on one GPU. Step N launches N + 1 marker kernels, so their count tells the steps apart.

MODE is `eager`, `graph` (each step replays a graph of three markers) or `hold` (it waits in step 5).
In step 5, rank 1 sleeps for ever with `hang`, and runs out of GPU memory with `oom`.
Without CUDA, the markers are ranges that the program makes by itself, inside a window and out.
"""

import os
import pathlib
import sys
import time

# NCCL allows one rank per GPU of a host, so each rank claims a host of its own.
os.environ |= {"NCCL_HOSTID": f"host{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}

import nvtx
import torch
import torch.distributed as dist

import torchx_prof

mode, device, folder = sys.argv[1:]


def markers(count):
    for _ in range(count):
        if device == "cuda":
            torch.cuda._sleep(1000)
        else:
            with nvtx.annotate("spin_kernel"), torch.profiler.record_function("spin_kernel"):
                pass


def graph_of_markers():
    if device != "cuda":
        return lambda: markers(3)
    markers(1)
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog calls CUDA from its own thread meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        markers(3)
    return graph.replay


def sleep_for_ever():
    time.sleep(10**6)


def allocate_too_much():
    if device != "cuda":
        raise torch.OutOfMemoryError("CUDA out of memory.")
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = torch.empty(2**30, dtype=torch.uint8, device=device)
    return kept, torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=device)


if device == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if device == "cuda" else "gloo")
replay = graph_of_markers() if mode == "graph" else None
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    if mode == "hold" and step == 5:
        dist.barrier()
        pathlib.Path(folder, f"held.{dist.get_rank()}").touch()
        for _ in range(3000):
            time.sleep(0.1)
    if mode in ("hang", "oom") and step == 5 and dist.get_rank() == 1:
        sleep_for_ever() if mode == "hang" else allocate_too_much()
    replay() if replay else markers(step + 1)
    # Long enough for a window to get samples from NVML.
    time.sleep(0.1)
    model(torch.ones(64, 512, device=device)).mean().backward()
    optimizer.step()
    if replay:
        torchx_prof.step()
dist.barrier()
dist.destroy_process_group()

"""A DDP job with data-loader workers, which writes down each step that it finishes."""

import itertools

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
loader = torch.utils.data.DataLoader(torch.randn(8192, 256), batch_size=8, num_workers=1)
with open(f"finished.{dist.get_rank()}", "w", buffering=1) as log:
    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        model(batch).mean().backward()
        optimizer.step()
        print(step, file=log)

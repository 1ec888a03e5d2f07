"""A Hydra app that knows nothing of torchx_prof. docs/launching.md shows how to profile its sweeps."""

import hydra
import torch
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr)
    for _ in range(20):
        model(torch.randn(64, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()

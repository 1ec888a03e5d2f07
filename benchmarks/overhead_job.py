"""The job that overhead.py times. It prints when it started, and how long each step took."""

import json
import sys
import time
from collections.abc import Callable

STARTED = time.time()

import torch  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Width, layers and batch: many tiny operators, or a few large ones.
SHAPES = {
    "launch-bound": (8, 100, 2),
    "compute-bound": (4096, 8, 4096) if DEVICE == "cuda" else (512, 3, 512),
}


def hand_placed_calls(first: int, stop: int) -> Callable[[int], None]:
    """What a user would write without torchx_prof: open and close the capture, and mark each step."""
    import nvtx

    ranges = {}

    def before(step: int) -> None:
        if first < step <= stop:
            nvtx.end_range(ranges["step"])
        if step == first:
            ranges["window"] = nvtx.start_range("window", domain="by_hand")
        if step == stop:
            nvtx.end_range(ranges["window"])
        if first <= step < stop:
            ranges["step"] = nvtx.start_range(f"step {step}")

    return before


def build_step(kind: str) -> Callable[[], None]:
    torch.set_num_threads(1)
    width, layers, batch = SHAPES[kind]
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    data = torch.randn(batch, width, device=DEVICE)

    def train() -> None:
        optimizer.zero_grad()
        model(data).mean().backward()
        optimizer.step()

    return train


def main(kind: str, steps: int, by_hand: str) -> None:
    train = build_step(kind)
    before = hand_placed_calls(*map(int, by_hand.split(":"))) if by_hand else None
    ends = [time.time()]
    for step in range(steps):
        train()
        if before:
            before(step + 1)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        ends.append(time.time())
    print(json.dumps({"started": STARTED, "ends": ends, "device": DEVICE}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])

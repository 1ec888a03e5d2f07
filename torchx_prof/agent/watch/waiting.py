"""Tells from a stack whether the training thread may be waiting for other ranks, or is evaluating."""

from __future__ import annotations

import dis
import re
from types import CodeType, FrameType

# Where the innermost frame is in one of these. DDP and FSDP wait inside the backward pass.
_WAITING_MODULES = (
    *("torch.distributed.", "torch.nn.parallel.", "torch.futures.", "torch.autograd.", "torch.cuda."),
    *("torch._ops.", "torch._tensor_str.", "torch._C._distributed", "deepspeed.comm.", "horovod.", "mpi4py."),
)
_WRAPPERS = "torchx_prof.agent.marks."
# Native calls have no frame, so these are looked for among the names that the innermost line uses.
_WAITING_CALL = re.compile(
    r"wait|synchronize|[Bb]arrier|all_?reduce\w*|all_?gather\w*|reduce_scatter\w*|all_?to_?all\w*|broadcast|"
    r"send|recv",
    re.IGNORECASE,
)
_GPU_READS = {"item", "tolist", "cpu", "numpy"}
_EVALUATION = re.compile(r"(\w*_)?(eval|evaluate|evaluation|validate|validation)(_(loop|model|step|epoch))?")
_MOST_LINES = 4096


class StackReader:
    def __init__(self) -> None:
        self._names: dict[tuple[CodeType, int], set[str]] = {}

    def may_wait(self, frame: FrameType, on_gpu: bool) -> bool:
        # In a window, the native backward pass is called by a wrapper of ours.
        while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_WRAPPERS):
            frame = frame.f_back
        if f"{frame.f_globals.get('__name__')}.".startswith(_WAITING_MODULES):
            return True
        names = self._names_on(frame.f_code, frame.f_lineno)
        if frame.f_globals.get("__name__") in ("threading", "queue", "multiprocessing.connection"):
            # It waits for a thread or a worker of its own.
            return False
        return any(map(_WAITING_CALL.fullmatch, names)) or (on_gpu and not _GPU_READS.isdisjoint(names))

    def evaluates(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if _EVALUATION.fullmatch(frame.f_code.co_name):
                return not str(frame.f_globals.get("__name__")).startswith("torch.")
            frame = frame.f_back
        return False

    def _names_on(self, code: CodeType, line: int) -> set[str]:
        if (names := self._names.get((code, line))) is None:
            if len(self._names) >= _MOST_LINES:
                self._names.clear()
            spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
            names = self._names[code, line] = {
                instruction.argval
                for instruction in dis.get_instructions(code)
                if instruction.opcode in dis.hasname and any(instruction.offset in span for span in spans)
            }
        return names

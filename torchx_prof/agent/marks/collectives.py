"""Marks gloo's calls, and the time that the training thread waits for them.

The dispatcher is the one place that sees every call as it is issued, those of DDP's C++ reducer too. The
Flight Recorder tells only afterwards, which is too late for NVTX. A call's end is polled for: a callback on
its future would make gloo's threads wait for the GIL, and abort a process that exits meanwhile.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, NamedTuple

from torchx_prof.agent import autograd_graph, gpu
from torchx_prof.agent.hooks import dynamo
from torchx_prof.agent.hooks.patches import Patches
from torchx_prof.agent.marks.c10d_calls import OPERATORS, Group, Operator, tensors_in
from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.marks.ticker import Ticker
from torchx_prof.notation import WAIT_MARK

# Every call passes this key, in inference mode too, and c10d has no kernel of its own there.
_KEY = "BackendSelect"
_POLL_S, _POLL_WHILE_BLOCKED_S = 0.002, 0.0003
# gloo finishes these only inside `wait`.
_NOT_POLLED = ("send", "recv", "reducescatter")
# torch does not keep a kernel alive while it runs, and another thread may be about to enter one of ours.
_retired_kernels: list[Any] = []


class _Call(NamedTuple):
    mark: object
    work: Any
    polled: bool
    # By which `wait_tensor` knows it.
    outputs: set[int]


class Collectives:
    def __init__(self, marker: Marker, patches: Patches) -> None:
        self._marker = marker
        self._patches = patches
        self._torch: Any = None
        self._libraries: list[Any] = []
        self._ticker = Ticker(self._tick)
        self._polling = False
        self._groups: dict[Any, Group] = {}
        # By the id of the work, which the program gets as the same Python object while we hold it.
        self._pending: dict[int, _Call] = {}
        self._watched_backward = -1
        self._backward_wait: object = None
        self._groups_seen = 0

    def install_if_needed(self) -> None:
        """A job without a gloo group is left alone, and so is one whose GPUs communicate through NCCL."""
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        if self._torch is not None or c10d is None or len(c10d._world.pg_map) == self._groups_seen:
            return
        self._groups_seen = len(c10d._world.pg_map)
        backends = " ".join(list(c10d._world.pg_backend_config.values()))
        # The report would use only the kernels there, and every NCCL call would pass through Python.
        if "gloo" in backends and not ("nccl" in backends and gpu.in_use()):
            self._torch = sys.modules["torch"]
            self._install()

    def remove(self) -> None:
        while self._libraries:
            self._libraries.pop()._destroy()
        self._pending, self._groups = {}, {}

    def stop(self) -> None:
        self._ticker.stop()

    def _install(self) -> None:
        self._ticker.start()
        kernels = {name: functools.partial(self._issue, operator) for name, operator in OPERATORS.items()}
        self._register("c10d", kernels)
        self._register("_c10d_functional", {"wait_tensor": self._wait_tensor})
        self._patches.add("torch._C._distributed_c10d:Work.wait", self._wrap_work_wait)
        self._patches.add("torch._C:Future.wait", functools.partial(self._wrap_wait, self._any_pending))
        # DDP sends its buffers with this before each forward, and it waits in C++.
        self._patches.add(
            "torch.distributed:_broadcast_coalesced", functools.partial(self._wrap_wait, self._is_on_gloo)
        )

    def _register(self, namespace: str, kernels: dict[str, Any]) -> None:
        torch = self._torch
        self._libraries.append(library := torch.library.Library(namespace, "IMPL"))
        below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))
        for name, kernel in kernels.items():
            if (packet := getattr(getattr(torch.ops, namespace), name, None)) is None:
                continue
            library.impl(name, _kernel(kernel, packet.default, below), _KEY, with_keyset=True)
            if hasattr(torch.library, "get_kernel"):
                _retired_kernels.append(torch.library.get_kernel(packet.default, _KEY))

    def _issue(self, operator: Operator, run: Any, args: tuple[Any, ...]) -> Any:
        marker = self._marker
        mark = marker.safely(self._begin_call, operator, args)
        if mark is None:
            return run()
        # The monitored barrier does all its waiting in here.
        wait = marker.safely(self._begin_wait) if operator is OPERATORS["monitored_barrier_"] else None
        try:
            result = run()
        except BaseException:
            marker.safely(marker.end, mark)
            raise
        finally:
            marker.safely(marker.end, wait)
        marker.safely(self._track, operator, mark, args, result)
        return result

    def _begin_call(self, operator: Operator, args: tuple[Any, ...]) -> object:
        group = self._group(self._torch.distributed.ProcessGroup.unbox(args[operator.group]))
        if not group.gloo_devices or not self._works_for_training():
            return None
        tensors = tensors_in(args[operator.sized_by])
        if not tensors or tensors[0].device.type not in group.gloo_devices:
            return None
        return self._marker.begin(group.mark_name(operator, args))

    def _group(self, group: Any) -> Group:
        if group not in self._groups:
            self._groups[group] = Group(self._torch.distributed, group)
        return self._groups[group]

    def _works_for_training(self) -> bool:
        """The program's other threads do not keep to the steps, so the members' windows would differ."""
        me = threading.get_ident()
        return me == self._marker.thread or not any(
            thread.ident == me and not isinstance(thread, threading._DummyThread)
            for thread in threading.enumerate()
        )

    def _track(self, operator: Operator, mark: object, args: tuple[Any, ...], result: Any) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else self._torch.distributed.Work.unbox(boxed)
        if work is None:
            self._marker.end(mark)
            return
        polled = operator.op not in _NOT_POLLED
        addresses = set() if polled else {tensor.data_ptr() for tensor in tensors_in(args[0])}
        self._pending[id(work)] = _Call(mark, work, polled, addresses)
        if not polled:
            return
        # The only flag of these operators is `async_op`. Without it, the caller waits at once.
        if not self._polling and not any(arg is False for arg in args):
            self._wake()
        if (backward := self._torch._C._current_graph_task_id()) not in (-1, self._watched_backward):
            self._watched_backward = backward
            # DDP queues the callback in which it waits only after its last bucket, so ours comes first.
            autograd_graph.after_backward(functools.partial(self._marker.safely, self._autograd_is_done))

    def _autograd_is_done(self) -> None:
        if self._poll():
            self._backward_wait = wait = self._marker.begin(WAIT_MARK)
            autograd_graph.after_backward(functools.partial(self._marker.safely, self._end_wait, wait))
            self._wake()

    def _wake(self) -> None:
        self._polling = True
        self._ticker.wake()

    def _tick(self) -> float | None:
        self._polling = False
        wait = self._backward_wait
        if self._marker.safely(self._poll):
            self._polling = True
            return _POLL_S if wait is None else _POLL_WHILE_BLOCKED_S
        # What follows is DDP's own work, of copying the gradients back.
        self._marker.safely(self._marker.end, wait)
        return None

    def _poll(self) -> bool:
        """End the marks of the calls that are done, and say whether any others can be polled again."""
        running = False
        for call in list(self._pending.values()):
            if call.polled and call.work.is_completed():
                self._finish(call.work)
            else:
                running |= call.polled
        return running

    def _finish(self, work: Any) -> None:
        if (call := self._pending.pop(id(work), None)) is not None:
            self._marker.end(call.mark)

    def _begin_wait(self) -> object:
        return self._marker.begin(WAIT_MARK) if threading.get_ident() == self._marker.thread else None

    def _end_wait(self, wait: object) -> None:
        self._poll()
        self._marker.end(wait)
        if wait is self._backward_wait:
            self._backward_wait = None

    def _any_pending(self, *_: Any) -> bool:
        return bool(self._pending)

    def _is_on_gloo(self, group: Any = None, tensors: Any = None, *_: Any) -> bool:
        return bool(tensors) and tensors[0].device.type in self._group(group).gloo_devices

    def _wrap_work_wait(self, function: Any) -> Any:
        return self._wrap_wait(lambda work, *_: id(work) in self._pending, function, self._finish)

    def _wait_tensor(self, run: Any, args: tuple[Any, ...]) -> Any:
        wait = self._wrap_wait(self._any_pending, lambda tensor: run(), self._finish_output)
        return wait(*args)

    def _finish_output(self, tensor: Any) -> None:
        for call in list(self._pending.values()):
            if call.outputs and tensor.data_ptr() in call.outputs:
                self._finish(call.work)

    def _wrap_wait(self, blocks: Any, function: Any, finish: Any = None) -> Any:
        """A call is a wait if `blocks(*args)`. `finish(args[0])` ends what it has waited for."""
        marker = self._marker

        def wait(*args: Any, **kwargs: Any) -> Any:
            if dynamo.tracing() or not marker.safely(blocks, *args):
                return function(*args, **kwargs)
            mark = marker.safely(self._begin_wait)
            try:
                result = function(*args, **kwargs)
                if finish is not None:
                    marker.safely(finish, args[0])
                return result
            finally:
                marker.safely(self._end_wait, mark)

        dynamo.never_compile(wait)
        return wait


def _kernel(handle: Any, operator: Any, below: Any) -> Any:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        compiler = dynamo.swap_callback(None)
        try:
            return handle(functools.partial(operator.redispatch, keys & below, *args, **kwargs), args)
        finally:
            dynamo.swap_callback(compiler)

    dynamo.never_compile(kernel)
    return kernel

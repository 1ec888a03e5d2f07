"""The program that `doctor` profiles: five steps, each with one kernel where there is a GPU.

It asks the CUDA driver itself, so it needs no torch. If it cannot, it prints why and goes on.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

import torchx_prof

# The driver compiles this for whichever GPU it has.
_KERNEL = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry torchx_prof_trial() { ret; }\n"


def _kernel_launcher() -> Callable[[], None]:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := driver[name](*arguments):
            raise OSError(f"{name} returned CUDA error {code}")

    device = ctypes.c_int()
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), _KERNEL)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"torchx_prof_trial")

    def launch() -> None:
        call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        call("cuCtxSynchronize")

    return launch


def main(backend: str, device: str) -> int:
    if backend == "torch":
        import torch

        if device == "gpu" and torch.cuda.is_available():
            torch.cuda.init()
    launch = None
    try:
        launch = _kernel_launcher() if device == "gpu" else None
    except OSError as error:
        print(error)
    for _ in range(5):
        if launch:
            launch()
        time.sleep(0.1)
        torchx_prof.step()
    return 0

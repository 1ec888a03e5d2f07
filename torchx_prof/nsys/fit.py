"""Fits our flags to the nsys and the GPUs of this node."""

from __future__ import annotations

import contextlib
import fcntl
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from torchx_prof.errors import RunFailed
from torchx_prof.notation import pci_slot
from torchx_prof.nsys.program import ask
from torchx_prof.options.profile import Profile
from torchx_prof.plan.nsys_flags import METRICS, Flags, without_async

PROBE_TIMEOUT_S = 60
DISCARD_ENVIRONMENT = "discard-environment"
# Stands among the known flags where `--capture-range-end` has that mode.
ASYNC_MODE = "capture-range-end=async"
_OLD_METRICS = "gpu-metrics-device"
# Where nsys lacks one of these, it behaves as we ask or cannot do otherwise.
_OPTIONAL = ("cuda-event-trace", "cuda-graph-trace", "cpuctxsw")
_CREDENTIAL = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY|(API|ACCESS|PRIVATE)_KEY)(_|$)"
)
_PCI = r"PCI\[([0-9A-Fa-f:.]+)\]"
_COUNTER_REFUSALS = {
    r"ERR_NVGPUCTRPERM|privilege|permission": (
        "this user may not read the GPU's counters; an administrator can allow it by loading the nvidia "
        "module with NVreg_RestrictProfilingToAdminUsers=0"
    ),
    r"already under profiling|DCGM": (
        "another collector holds the counters, DCGM or another profiler; an administrator can release "
        "DCGM's hold for the job with `dcgmi profile --pause`"
    ),
    r"\bMIG\b|multi-instance": (
        "the GPU is divided by MIG, where nsys reads no counters; an administrator can turn MIG off"
    ),
    r"no such GPU|GPUs not found|none of the installed GPUs|not supported|couldn't be identified": (
        "nsys finds no GPU whose counters it can read"
    ),
}


def known_flags(nsys: str, shared: Path) -> set[str]:
    """Asked once per node: the first rank writes the answer, and the others wait for it."""
    with open(shared / "nsys-flags", "a+") as cache:
        with contextlib.suppress(OSError):
            fcntl.flock(cache, fcntl.LOCK_EX)
        cache.seek(0)
        for line in cache:
            program, _, names = line.rpartition("\t")
            if program == nsys and line.endswith("\n"):
                return set(names.split())
        usage = ask(nsys, "profile", "--help", timeout=PROBE_TIMEOUT_S, tmpdir=shared)
        flags = set(re.findall(r"^\s+(?:-\w, )?--([\w-]+)(?:=|\s*$)", usage, re.MULTILINE))
        if "capture-range" not in flags:
            raise RunFailed(f"{nsys} does not answer like Nsight Systems")
        if "'async'" in usage:
            flags.add(ASYNC_MODE)
        cache.write(f"{nsys}\t{' '.join(flags)}\n")
        return flags


def fit(flags: Flags, known: Collection[str], profile: Profile) -> Flags:
    if ASYNC_MODE not in known:
        flags = without_async(flags, profile)
    fitted = {
        _metrics_flag(known) if name == METRICS else name: value
        for name, value in flags.items()
        if name in known or name not in _OPTIONAL
    }
    return {DISCARD_ENVIRONMENT: "true", **fitted} if DISCARD_ENVIRONMENT in known else fitted


def _metrics_flag(known: Collection[str]) -> str:
    return METRICS if METRICS in known else _OLD_METRICS


def exposed_credentials(fitted: Flags, env: Mapping[str, str]) -> list[str]:
    """The names of variables that look secret, and that the report will hold."""
    if fitted.get(DISCARD_ENVIRONMENT) == "true":
        return []
    return sorted(name for name, value in env.items() if value and _CREDENTIAL.search(name.upper()))


def metrics_devices(nsys: str, known: Collection[str], addresses: Sequence[str] | None, tmpdir: Path) -> str:
    """nsys's own indices for the GPUs at these PCI addresses. None: NVML could not say which they are."""
    if addresses is None:
        if METRICS not in known:
            raise RunFailed("this nsys cannot choose the job's GPUs by itself; install nvidia-ml-py")
        return "cuda-visible"
    listing = ask(nsys, "profile", f"--{_metrics_flag(known)}=help", timeout=PROBE_TIMEOUT_S, tmpdir=tmpdir)
    usable, _, unusable = listing.partition("Some GPUs are not supported")
    indices = {pci_slot(listed): index for index, listed in re.findall(rf"^\s*(\d+): .*{_PCI}", usable, re.M)}
    for address in addresses:
        if pci_slot(address) not in indices:
            # Other jobs' GPUs are listed too, each with its own reason.
            reasons = {pci_slot(listed): line for line, listed in re.findall(rf"(.*{_PCI}.*)", unusable)}
            said = " ".join(reasons.get(pci_slot(address), listing).split())[:300]
            raise RunFailed(counter_refusal(said) or f"nsys does not list the GPU at {address}: {said}")
    return ",".join(indices[pci_slot(address)] for address in addresses)


def counter_refusal(said: str) -> str | None:
    """The cause and the fix, if what nsys said is about the GPU's counters."""
    for pattern, explanation in _COUNTER_REFUSALS.items():
        if re.search(pattern, said, re.IGNORECASE):
            return f"{explanation} (nsys: {said})"
    return None

"""Stands in for the GPUs' counters, in front of the real nsys. The messages are nsys's own.

COUNTERS: a folder for a lock per host and GPU, and a line per session that got them.
REFUSAL: what to answer to every request for them instead.
"""

import fcntl
import os
import socket
import sys

# In the opposite order to NVML's.
LISTING = "".join(f"\t{i}: Hopper GH100 | NVIDIA H200 PCI[0000:{4 - i}b:00.0]\n" for i in range(4))

words = [word for word in sys.argv[1:] if not word.startswith("--gpu-metrics-frequency=")]
for word in [word for word in words if word.startswith("--gpu-metrics-device")]:
    words.remove(word)
    flag, _, devices = word.partition("=")
    if devices == "help":
        print(f"Possible {flag} values are:\n{LISTING}\tall: Select all supported GPUs")
        sys.exit(0)
    refusal = os.environ.get("REFUSAL")
    for device in devices.split(","):
        lock = os.open(f"{os.environ['COUNTERS']}/{socket.gethostname()}.{device}", os.O_CREAT | os.O_RDWR)
        os.set_inheritable(lock, True)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            refusal = "Already under profiling"
    if refusal:
        sys.exit(refusal)
    with open(f"{os.environ['COUNTERS']}/sessions", "a") as log:
        print(socket.gethostname(), os.environ.get("RANK"), word, file=log)
with open(f"{os.environ['COUNTERS']}/calls", "a") as log:
    print(socket.gethostname(), *words[:2], file=log)
# The real nsys needs more of NVML than the stand-in has.
del os.environ["LD_LIBRARY_PATH"]
os.execv(os.environ["REAL_NSYS"], [os.environ["REAL_NSYS"], *words])

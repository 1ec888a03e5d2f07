"""Steps without torch. Variables steer it, so that any arguments can be passed.

SEEN: a folder for its arguments and environment. STEPS, STEP_S: how many steps, and how long each.
FAIL: `rank:step:exit code`. HOLD: `step:file`, to wait at that step until the file exists.
RUN: `step:code`, to run Python code in that step. TRAINED: a file to create after the last step.
EXIT: its exit code. STOP: a file that ends it once it exists.
"""

import json
import os
import pathlib
import sys
import time

rank = os.environ.get("RANK", "0")
if "SEEN" in os.environ:
    seen = {"args": sys.argv[1:], "env": dict(os.environ), "python": sys.executable, "cwd": os.getcwd()}
    pathlib.Path(os.environ["SEEN"], f"seen.{rank}.json").write_text(json.dumps(seen))
print(f"out of rank {rank}", flush=True)
print(f"err of rank {rank}", file=sys.stderr, flush=True)

hold_step, _, hold_file = os.environ.get("HOLD", "").partition(":")
for step in range(int(os.environ.get("STEPS", 8))):
    import torchx_prof

    if os.environ.get("FAIL", "").startswith(f"{rank}:{step}:"):
        sys.exit(int(os.environ["FAIL"].rpartition(":")[2]))
    if os.path.exists(os.environ.get("STOP", "")):
        break
    if hold_step == str(step):
        pathlib.Path(f"{hold_file}.{rank}.{os.environ.get('SLURM_RESTART_COUNT', 0)}").touch()
        while not os.path.exists(hold_file):
            time.sleep(0.05)
    if os.environ.get("RUN", "").startswith(f"{step}:"):
        exec(os.environ["RUN"].partition(":")[2])
    time.sleep(float(os.environ.get("STEP_S", 0.01)))
    torchx_prof.step()
if "TRAINED" in os.environ:
    pathlib.Path(f"{os.environ['TRAINED']}.{rank}").touch()
if "EXIT" in os.environ:
    sys.exit(int(os.environ["EXIT"]))

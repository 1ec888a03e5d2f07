"""The user's own sbatch and srun flags, refused where they would undo the placement."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torchx_prof.options import values

_LONG_NAMES = {
    "N": "nodes",
    "n": "ntasks",
    "m": "distribution",
    "a": "array",
    "c": "cpus-per-task",
    "G": "gpus",
    "i": "input",
    "W": "wait",
}
_RESERVED = {
    "give the job's shape with -j": ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "distribution"),
    "every rank must see all of its node's GPUs; give them with --gpu": ("gpus-per-task", "gpu-bind"),
    "submit each job by itself, or use torchx_prof.AutoExecutor": ("array",),
    "it would take over the batch script or its tasks; remove it": ("wrap", "multi-prog", "input", "pty"),
    "it would block the submission, or kill ranks that are still saving; remove it": ("wait",),
}


def flag_names(words: list[str]) -> Iterator[str]:
    for word in words:
        if word.startswith("--"):
            yield word[2:].partition("=")[0]
        elif word.startswith("-"):
            yield _LONG_NAMES.get(word[1:2], word[1:2])


def _own_words(words: list[str]) -> list[str]:
    """Only the flags in front of a wrapper such as `apptainer exec --nv`, whose own are not Slurm's."""
    for index, word in enumerate(words):
        before = words[index - 1] if index else ""
        if not word.startswith("-") and (not before.startswith("-") or "=" in before):
            return words[:index]
    return words


def parse(value: object) -> list[str]:
    words = values.flag_words(value)
    if ":" in words:
        raise ValueError("a lone ':' would start a heterogeneous job; remove it")
    for name in flag_names(_own_words(words)):
        for fix, reserved in _RESERVED.items():
            if name in reserved:
                raise ValueError(f"--{name} would break the plan: {fix}")
    return words


def parse_sbatch(value: object) -> list[str]:
    words = parse(value)
    if stray := words[len(_own_words(words)) :]:
        raise ValueError(f"{stray[0]!r} belongs to no flag; write each as --name=value")
    return words


def asks_for_gpus(words: list[str]) -> bool:
    names = set(flag_names(words))
    return bool(names & {"gpus", "gpus-per-node"}) or (
        "gres" in names and any(word.removeprefix("--gres=").startswith("gpu") for word in words)
    )


def asks_for_cpus(words: list[str]) -> bool:
    return not {"cpus-per-task", "cpus-per-gpu"}.isdisjoint(flag_names(words))


def chooses_cpu_binding(sbatch_words: list[str], srun_words: list[str], env: Mapping[str, str]) -> bool:
    """`--hint` counts too: srun refuses it together with `--cpu-bind`."""
    flags = {*flag_names(sbatch_words), *flag_names(_own_words(srun_words))}
    # Inside a job step, Slurm itself sets SLURM_CPU_BIND, beside SLURM_CPU_BIND_TYPE.
    variables = ("SLURM_HINT", "SBATCH_HINT", *(() if "SLURM_CPU_BIND_TYPE" in env else ("SLURM_CPU_BIND",)))
    return bool(flags & {"cpu-bind", "cpu_bind", "hint"}) or any(map(env.get, variables))

"""What can be told about a command from its words."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath

_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "horovodrun", "fabric"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"}
_SHELLS = ("bash", "sh")
_QUOTED = r"""'[^']*'|"[^"$`\\]*"|\\[^\n]"""
_MACRO = r"\$\{(?:app_id|replica_id|img_root)\}"
# dist.ddp leaves this for bash to expand. The supervisor finds the first host by itself.
_FIRST_HOST = r"\$\$\{\$\{rank0_env\}(?::[=-]localhost)?\}|\$\$\$\{rank0_env\}"


def is_python(word: str) -> bool:
    return re.fullmatch(r"python[\d.]*", PurePath(word).name) is not None


def shell_script(command: Sequence[str]) -> str | None:
    if len(command) == 3 and PurePath(command[0]).name in _SHELLS and command[1] == "-c":
        return command[2]
    return None


def simple_words(script: str) -> list[str] | None:
    """The words of a shell script that is one plain command. None where only a shell could run it."""
    script = re.sub(rf"(--rdzv[_-]endpoint[= ])(?:{_FIRST_HOST})", r"\1localhost", script.strip(), count=1)
    if not re.fullmatch(r"[\w@%+=:,./ \t-]*", re.sub(f"{_QUOTED}|{_MACRO}", "", script)):
        return None
    words = shlex.split(script)
    return words[1:] if words[:1] == ["exec"] else words


def runs_launcher(command: Sequence[str]) -> bool:
    """Whether the command runs a known launcher, which starts ranks of its own."""
    if script := shell_script(command):
        return any(
            PurePath(word).name in _LAUNCHERS | _LAUNCHER_MODULES for word in re.split(r"[\s;&]+", script)
        )
    return PurePath(command[0]).name in _LAUNCHERS or not _LAUNCHER_MODULES.isdisjoint(command[1:4])


def python_script(command: Sequence[str]) -> str | None:
    """The file that the first Python in a command runs, where that is plain to see."""
    words = (word for word in command if word != "-u")
    for word in words:
        if is_python(word):
            script = next(words, "")
            return script if re.fullmatch(r"[^-$][^$]*\.py", script) else None
    return None


def name_of(command: Sequence[str]) -> str:
    """A short name for a job: its script's or module's, else its program's."""
    for before, word in zip(["", *command], command, strict=False):
        if before == "-m" and is_python(command[0]):
            return file_safe(word.rpartition(".")[2])
        if re.fullmatch(r"[^\s=]+\.(py|sh)", word):
            return file_safe(PurePath(word).stem)
    return file_safe(PurePath(command[0]).name)


def file_safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip(".-")[:60] or "job"

"""Decides which processes take on the agent, and when.

A process takes it when it shows that it trains: it builds an optimizer, ends a step, or starts a profiler.
Until its first step has ended it may still be a launcher, so its children are armed too.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from torchx_prof.agent.backends import nsys_attachment
from torchx_prof.agent.config import CONFIG_VARIABLE, AgentConfig
from torchx_prof.agent.hooks.imports import after_import
from torchx_prof.agent.last_words import LastWords
from torchx_prof.agent.watch import responder
from torchx_prof.terminal import say

if TYPE_CHECKING:
    from torchx_prof.agent.agent import Agent
    from torchx_prof.agent.channel import Channel

# Set in a process that sitecustomize has armed.
process: Process | None = None


def arm(home: str) -> None:
    """`home` is the entry that the supervisor put on PYTHONPATH."""
    global process
    if process is None:
        process = Process(os.environ[CONFIG_VARIABLE], home)
        after_import("torch", process.torch_imported)
        nsys_attachment.protect()
        process.watch_from_the_start()
        # Imported now, so that the program's `step()` and `range()` work even if scratch is deleted.
        __import__("torchx_prof.agent.api")


class Process:
    """The wrappers in torch report here, and not to the agent, which a fork drops."""

    def __init__(self, config_text: str, home: str) -> None:
        self.agent: Agent | None = None
        self._config_text = config_text
        self._config: AgentConfig | None = None
        self._home = home
        self._may_take = True
        self._trains = False
        self._watching_exit = False
        self._responder: responder.Responder | None = None
        self._last_words: LastWords | None = None

    @property
    def config(self) -> AgentConfig:
        if self._config is None:
            import json

            fields = json.loads(self._config_text).items()
            self._config = AgentConfig(**{k: v for k, v in fields if k in AgentConfig._fields})
        return self._config

    def watch_from_the_start(self) -> None:
        """A rank may hang or fail before it has imported torch."""
        self._last_words = last_words = LastWords(self.config)
        atexit.register(lambda: None if self._watching_exit else last_words.tell(None))
        if self.config.watch:
            self._responder = responder.Responder(self._answer)
            self._responder.install()

    def torch_imported(self, torch: Any) -> None:
        try:
            from torchx_prof import protocol
            from torchx_prof.agent.steps.updates import UpdateWatcher
            from torchx_prof.agent.versions import versions_of
            from torchx_prof.notation import parse_windows

            config = self.config
            self._channel().send(protocol.Imported(versions_of(torch)))
            self._watch_exit()
            UpdateWatcher(self).install(torch)
            self._watch_other_profilers(torch)
            planned = parse_windows(config.steps)
            needs_first_step = (
                not config.launcher
                and config.first_step != "auto"
                and (config.steps in ("all", "api") or any(config.first_step in steps for steps in planned))
            )
            if needs_first_step and _program_has_only_its_own_steps() and (agent := self.take()):
                # Its data loaders import the same code, and must not take on the agent too.
                self._disarm_children()
                agent.begin()
        except Exception as error:
            self._give_up(error)

    def take(self) -> Agent | None:
        """The agent, started now if this process may have one."""
        if self.agent is None and self._may_take:
            self._may_take = False
            try:
                self._start_agent()
            except Exception as error:
                self._give_up(error)
        return self.agent

    def built(self, optimizer: Any) -> None:
        if agent := self.take():
            agent.built(optimizer)

    def updated(self, optimizer: Any) -> None:
        if agent := self.agent or self.take():
            agent.updated(optimizer)

    def framework_built(self, engine: Any) -> None:
        # An engine without an optimizer holds a frozen model.
        if getattr(engine, "optimizer", None) is not None and (agent := self.take()):
            agent.rounds.framework_built(engine)

    def framework_updated(self, engine: Any) -> None:
        if agent := self.agent or self.take():
            agent.rounds.expect_only_frameworks()
            agent.updated(engine)

    def nested(self, optimizer: Any) -> None:
        if self.agent is not None:
            self.agent.rounds.nested(optimizer)

    def _watch_other_profilers(self, torch: Any) -> None:
        if self.config.backend != "none":
            from torchx_prof.agent.own_profilers import OwnProfilers

            OwnProfilers(self.take).install(torch)
        if self.config.backend == "nsys":
            from torchx_prof.agent import cuda_profiler

            cuda_profiler.install(torch, self.take)

    def _start_agent(self) -> None:
        from torchx_prof.agent.agent import Agent

        nsys_attachment.keep_nsys_out_of_children()
        self.agent = Agent(self.config, self._disarm_children)
        self._watch_exit()
        if self._responder is not None:
            self._responder.start()

    def _answer(self, question: int, main_thread: int) -> bytes:
        from torchx_prof.agent.watch import answers

        if question == responder.ASK_RECORD:
            return answers.flight_record()
        return answers.stacks(self.config, self.agent, main_thread)

    def _watch_exit(self) -> None:
        from torchx_prof.agent.hooks import endings

        if not self._watching_exit:
            self._watching_exit = True
            endings.watch(self._ends)
            if self._last_words is not None:
                endings.watch_failing_exits(self._last_words.exits)
            os.register_at_fork(after_in_child=self._forked)

    def _disarm_children(self) -> None:
        self._trains = True
        if not self.config.launcher and os.environ.pop(CONFIG_VARIABLE, ""):
            self._restore_pythonpath()

    def _restore_pythonpath(self) -> None:
        # A shell script may have added entries since the supervisor put ours there.
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        rest = os.pathsep.join(entry for entry in entries if os.path.abspath(entry) != self._home)
        if rest or self.config.pythonpath is not None:
            os.environ["PYTHONPATH"] = rest
        else:
            os.environ.pop("PYTHONPATH", None)

    def _forked(self) -> None:
        agent, self.agent = self.agent, None
        if self._last_words is not None:
            self._last_words.forget()
        if agent is not None:
            agent.disown()
            self._may_take = self.config.launcher or not self._trains

    def _ends(self, exception: str | None, code: int | None) -> None:
        # First, since closing a window frees memory and takes time.
        if self._last_words is not None and code != 0:
            self._last_words.tell(self.agent)
        # The command itself, unlike its helpers, tells how it ended even if it never trained.
        is_command = os.getpid() == os.getpgrp() and not (self.config.launcher or nsys_attachment.forked())
        # nsys has been recording all along under `all`, and only an agent can save that.
        if agent := self.take() if is_command and self.config.steps == "all" else self.agent:
            agent.process_ends(exception, code)
        elif is_command:
            from torchx_prof import protocol

            self._channel().send(protocol.Exit(0, exception))

    def _channel(self) -> Channel:
        from torchx_prof.agent.channel import Channel

        return Channel(self.config.scratch, self.config.rank)

    def _give_up(self, error: Exception) -> None:
        self._may_take = False
        if self.agent is not None:
            self.agent.recorder.fail(error)
            return
        # Our files may be what is missing.
        with contextlib.suppress(Exception):
            self._channel().fault(f"{type(error).__name__}: {error}")
            return
        say(f"the agent cannot start, so nothing is profiled: {error!r}")


def _program_has_only_its_own_steps() -> bool:
    """Whether the code that is importing torch names `torchx_prof.step` and no optimizer.

    Such a program gives no later sign that its step 0 has begun.
    """
    names: set[str] = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and "torchx_prof" in frame.f_code.co_names:
            names |= _names_in(frame.f_code)
        frame = frame.f_back
    return "step" in names and not any("optim" in name.lower() for name in names)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)

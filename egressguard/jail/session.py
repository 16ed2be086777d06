"""One run, from building the jail to the command's exit."""

import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from egressguard.jail.attention import Attention
from egressguard.jail.backend import Backend
from egressguard.jail.disk import DiskWatch
from egressguard.jail.guard import Serving
from egressguard.jail.options import Options
from egressguard.jail.plan import Plan
from egressguard.jail.redirects import piped_files
from egressguard.jail.refusals import Refusals
from egressguard.jail.screen import Screen
from egressguard.jail.streams import say
from egressguard.jail.terminal import SECONDS_FOR_A_KEY, Terminal, terminal_streams
from egressguard.jail.trust import Trust, is_settled
from egressguard.jail.verifying import Outcome

TIMED_OUT = 124
_TICK_SECONDS = 0.2
_SECONDS_TO_EXIT = 3
_PASSED_ON = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP),
)


class Session:
    """Raises JailError, StartError or OSError."""

    def __init__(
        self,
        options: Options,
        plan: Plan,
        backend: Backend,
        guard: Serving,
        refusals: Refusals,
        attention: Attention,
        screen: Screen,
    ) -> None:
        self._options = options
        self._plan = plan
        self._backend = backend
        self._guard = guard
        self._refusals = refusals
        self._attention = attention
        self._screen = screen
        self._timed_out = False
        # What to tell the user once the terminal is theirs again.
        self.notes: list[str] = []
        self._terminal: Terminal | None = None
        self._asked_to_stop = False
        self._over = False
        self._signals = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self, decrypts: bool) -> int:
        """The command's exit status."""
        backend, state = self._backend, self._options.state
        with ExitStack() as cleanup:
            if not is_settled(self._guard.state, decrypts):
                # The jail is built with the CA and the bundles, so the guard must have written them.
                self._guard.wait_until_ready()
            self._trust = Trust(self._guard.state, self._options.upstream_ca)
            cleanup.callback(self._trust.remove)
            terminal = backend.build(self._guard.socket, self._trust, cleanup)
            self._guard.unlink_socket()
            if (ready := self._guard.wait_until_ready()) and ready.page_url:
                say(f"the review page is at {ready.page_url}")
            self._trust.catch_up()
            backend.protect()
            self._guard.admit()
            if self._options.verify:
                outcome = Outcome(backend.verify())
                self._guard.note_verified(outcome.verified)
                outcome.require_pass()
            self._attention.start()
            cleanup.callback(self._attention.stop)

            # This starts threads, so it comes after the last fork.
            pipes = cleanup.enter_context(piped_files())
            # The pipes are emptied only once nothing can write to them any more.
            cleanup.callback(backend.kill)
            outputs = [Path(f"/proc/self/fd/{number}") for number in pipes if number]
            self._disks = DiskWatch([*self._plan.view.written_places(), state, *outputs], cleanup)
            streams = [pipes.get(number, number) for number in backend.streams]
            if terminal:
                self._terminal = Terminal(terminal[0], terminal[1], self._screen)
                cleanup.callback(self._terminal.release_keyboard)
                cleanup.callback(self._terminal.restore_title)
                streams = [self._terminal.inner if n in terminal_streams() else n for n in streams]
            signals = self._catch_signals()
            if self._terminal:
                self._terminal.take_keyboard()
                if self._options.ask and self._terminal.holds_keyboard:
                    say("press Ctrl-] at any time to see the questions, refusals and changes.")
            # The command starts here, and no sooner.
            self._follow(signals, backend.start(streams))
            status = backend.wait()
            while self._terminal and self._terminal.show_output():
                pass
            if self._timed_out:
                self.notes.append("the command was ended at its --timeout.")
                return TIMED_OUT
            return status

    def _catch_signals(self) -> int:
        """Returns a pipe that holds the number of each signal that has come."""
        reader, writer = self._signals
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (*_PASSED_ON, signal.SIGWINCH):
            # As under nohup.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        return reader

    def _follow(self, signals: int, command: int) -> None:
        readers: dict[int, Callable[[], object]] = {
            signals: partial(self._pass_signals, signals),
            command: self._hear_backend,
        }
        if messages := self._guard.messages:
            guard = messages.fileno()
            readers[guard] = lambda: self._hear_guard(guard) or readers.pop(guard)
        terminal, due = self._terminal, 0.0
        deadline = time.monotonic() + (self._options.timeout or math.inf)
        if terminal:
            readers[terminal.master] = terminal.show_output
        while not self._over:
            reading, writing, patience = dict(readers), [], _TICK_SECONDS
            if not (terminal or messages):
                # With no terminal and no guard of its own, a run has only its disks and deadline to watch.
                patience = max(patience, min(self._disks.due, deadline) - time.monotonic())
            if terminal:
                terminal.take_keyboard()
                if terminal.paused:
                    # Not even the command's end closes the screen, or an answer would go to the next reader.
                    del reading[terminal.master], reading[command]
                if terminal.typed:
                    writing.append(terminal.master)
                if terminal.awaits_rest_of_key:
                    patience = SECONDS_FOR_A_KEY
                if terminal.wants_keys:
                    # First, as another handler may suspend us, after which there is nothing left to read.
                    reading = {0: terminal.read_keys} | reading
            readable, writable, _ = select.select(list(reading), writing, [], patience)
            for handle in readable:
                reading[handle]()
                if terminal and terminal.paused and handle == 0:
                    break
            if terminal and writable:
                terminal.pass_keys()
            if time.monotonic() >= due:
                self._disks.check()
                self._refusals.catch_up()
                self._trust.catch_up()
                for line in self._attention.show(terminal, self._refusals.status()):
                    say(line)
                self._keep_deadline(time.monotonic() - deadline)
                due = time.monotonic() + _TICK_SECONDS
            if terminal:
                terminal.catch_up()

    def _keep_deadline(self, overdue: float) -> None:
        if overdue >= _SECONDS_TO_EXIT:
            self._backend.kill()
        if overdue >= 0 and not self._timed_out:
            self._timed_out = True
            self._backend.signal(signal.SIGTERM)
            self._backend.signal(signal.SIGCONT)

    def _pass_signals(self, pipe: int) -> None:
        for number in os.read(pipe, 256):
            if number != signal.SIGWINCH:
                self._asked_to_stop |= number == signal.SIGTSTP
                if self._terminal:
                    self._terminal.close_screen()
                self._backend.signal(number)
            elif self._terminal:
                self._terminal.resize()

    def _hear_backend(self) -> None:
        if self._backend.has_ended():
            self._over = True
        elif self._asked_to_stop or (self._terminal and self._terminal.holds_keyboard):
            self._suspend()

    def _suspend(self) -> None:
        """The command has stopped, as by Ctrl-Z. So do we, until the shell's `fg` or `bg`."""
        if self._terminal:
            self._terminal.show_output()
            self._terminal.release_keyboard()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        # A raw terminal sent the rest of the job no signal.
        os.kill(os.getpid() if self._asked_to_stop else 0, signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self._asked_to_stop = False
        if self._terminal:
            self._terminal.take_keyboard()
        self._backend.signal(signal.SIGCONT)

    def _hear_guard(self, messages: int) -> bool:
        """Whether it still runs."""
        tell = self._terminal.say if self._terminal else say
        if text := os.read(messages, 64 * 1024):
            if said := text.decode(errors="replace").rstrip("\n"):
                tell(said.replace("\nwarning: ", "\negressguard: warning: "))
        else:
            tell("the guard has stopped, so the jail has no way out at all.")
        return bool(text)

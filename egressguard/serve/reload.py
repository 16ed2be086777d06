"""The policy file of a running guard: the first load, and noticing a change."""

import asyncio
import hashlib
import logging
import queue
import signal
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from egressguard.config.places import default_policy
from egressguard.config.settings import Settings
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.decrypt.secrets.reading import missing_secrets
from egressguard.policy_file.loading import presets
from egressguard.policy_file.schema import read_policy
from egressguard.serve.collector import exempt_from_collection
from egressguard.serve.watch import Watch

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_RETRY_SECONDS = 1.0
# In bytes. Below it, a garbage collection over the entries is too short to matter.
_LARGE = 100_000


@dataclass(frozen=True, slots=True)
class PolicyText:
    content: bytes
    # True if the default file does not exist yet, and `content` stands in for it.
    absent: bool


def build_policy(
    content: bytes,
    path: Path,
    presets: Mapping[str, bytes],
    settings: Settings,
    prepare: Callable[[Policy], None],
) -> Policy:
    """Blocks. Raises PolicyError."""
    with exempt_from_collection() if len(content) > _LARGE else nullcontext():
        policy = read_policy(content, str(path), presets, settings.flags)
        prepare(policy)
    return policy


class PolicyFile:
    def __init__(
        self, settings: Settings, prepare: Callable[[Policy], None], in_force: PolicyText | None = None
    ) -> None:
        """`prepare` makes what a policy needs, such as the CA, before it comes into force. It may raise.

        After a restart, the first policy is the one that was `in_force`, whatever is on disk.
        """
        self.path = settings.policy or default_policy()
        # Why the file on disk is not the policy in force.
        self.error: PolicyError | None = None
        self.file_sha256: str | None = None
        # The names of the entries of the last policy that was returned, for the metrics.
        self.rule_labels: frozenset[str] = frozenset()
        absent = in_force.absent if in_force else settings.policy is None and not self.path.exists()
        # The text of the last policy that was returned.
        self.text = in_force or PolicyText(b"", absent)
        self._inherited = in_force is not None
        self._watch = Watch(self.path, absent)
        self.background = _ReloadThread()
        weakref.finalize(self, self._watch.close)
        self._settings = settings
        self._prepare = prepare
        self._seen: bytes | Problem = b""
        self._forced = False
        self._retry_at: float | None = None
        # The callbacks of `when_current`: those that wait for a read, and those whose read is being acted on.
        self._awaiting_read: list[Callable[[], object]] = []
        self._awaiting_action: list[Callable[[], object]] = []

    @property
    def absent(self) -> bool:
        """Whether the default file has yet to be written."""
        return self._watch.absent

    def load(self) -> Policy:
        """Raises PolicyError."""
        first = self._watch.read_with_spare()
        self._seen = self.text.content if self._inherited else first.content
        if isinstance(self._seen, Problem):
            raise PolicyError([self._seen])
        # This takes the spare descriptors, before any client can connect.
        self._watch.advance(first)
        return self._build(self._seen)

    def force(self) -> None:
        """Load again even if nothing has changed."""
        self._forced = True

    def when_current(self, callback: Callable[[], object]) -> None:
        """Call it once the file has been read afresh, and any change in it has been put in force."""
        self._awaiting_read.append(callback)

    async def changed(self) -> Policy | PolicyError:
        """Wait for the next change. A new policy is returned only once the file is known to be whole."""
        loop = asyncio.get_running_loop()
        while True:
            while self._awaiting_action:
                self._awaiting_action.pop()()
            await asyncio.sleep(POLL_SECONDS)
            asked_before = len(self._awaiting_read)
            content = await self._read()
            if content is not None:
                self._awaiting_action = [self._awaiting_read.pop(0) for _ in range(asked_before)]
            retry = self._retry_at is not None and loop.time() >= self._retry_at
            news = self._forced or content != self._seen
            if content is None or not (news or retry):
                continue
            self._seen, self._forced, self._retry_at = content, False, None
            try:
                if isinstance(content, Problem):
                    raise PolicyError([content])
                policy = await self.background.run(partial(self._build, content))
            except PolicyError as error:
                if isinstance(error, _NotReady):
                    self._retry_at = loop.time() + _RETRY_SECONDS
                if news or str(error) != str(self.error):
                    self.error = error.with_traceback(None)
                    return error
            else:
                self.error = None
                return policy

    async def _read(self) -> bytes | Problem | None:
        try:
            current = await self.background.run(self._watch.read)
        except OSError:
            current = self._watch.read_with_spare()
        try:
            return await self.background.run(partial(self._watch.whole, current, self._seen))
        finally:
            self._watch.advance(current)

    def _build(self, content: bytes) -> Policy:
        self.file_sha256 = hashlib.sha256(content).hexdigest()
        try:
            policy = build_policy(content, self.path, presets(), self._settings, self._make_ready)
        except PolicyError:
            raise
        except Exception as error:
            logger.exception("internal error while reading the policy")
            message = f"the policy could not be read ({type(error).__name__})"
            raise PolicyError([Problem(Place(str(self.path)), message, "Report this as a fault")]) from None
        self.text = PolicyText(content, self.absent)
        return policy

    def _make_ready(self, policy: Policy) -> None:
        if problems := missing_secrets(policy, self.path.parent):
            raise _NotReady(problems)
        try:
            self._prepare(policy)
        except PolicyError as error:
            raise _NotReady(error.problems) from None
        self.rule_labels = _rule_labels(policy)


def _rule_labels(policy: Policy) -> frozenset[str]:
    denials = (rule.label for scope in policy.scopes for rule in scope.own_deny)
    return frozenset((*(rule.label for rule in policy.rules), *denials))


class _ReloadThread:
    """A thread for reloading alone. The loop's shared pool can be busy, and would hold up the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name="reload", daemon=True)
        weakref.finalize(self, self._jobs.put, None)

    async def run[T](self, job: Callable[[], T]) -> T:
        if self._thread.ident is None:
            self._thread.start()
        outcome: Future[T] = Future()
        self._jobs.put(partial(_fulfil, outcome, job))
        return await asyncio.wrap_future(outcome)


def _work(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    # A signal that this thread took just before a restart would be lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while job := jobs.get():
        job()
        # Otherwise the idle thread would keep the job's result alive.
        del job


def _fulfil(outcome: Future[Any], job: Callable[[], object]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)


class _NotReady(PolicyError):
    """The policy is valid, but something that it needs is missing. That may be fixed without an edit."""

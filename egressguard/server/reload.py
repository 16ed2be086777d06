"""The policy file of a running guard: the first load, and noticing a change."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from contextlib import nullcontext

from egressguard.config.loading import REFUSE_EVERYTHING, policy_from, read_file
from egressguard.config.places import default_policy
from egressguard.config.secrets import missing_secrets
from egressguard.config.settings import Settings
from egressguard.policy.model import Policy
from egressguard.policy.problems import Place, PolicyError, Problem
from egressguard.server.collector import exempt_from_collection

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_RETRY_SECONDS = 1.0
# In bytes. Below it, a garbage collection over the entries is too short to matter.
_LARGE = 100_000


class PolicyFile:
    def __init__(self, settings: Settings, prepare: Callable[[Policy], None]) -> None:
        """`prepare` makes what a policy needs, such as the CA, before it comes into force. It may raise."""
        self.path = settings.policy or default_policy()
        # The default file may be missing until the user writes one. Once seen, it may not vanish.
        self.absent = settings.policy is None and not self.path.exists()
        # Why the file on disk is not the policy in force.
        self.error: PolicyError | None = None
        self.file_sha256: str | None = None
        self._flags = settings.flags
        self._prepare = prepare
        self._seen: bytes | Problem = b""
        self._forced = False
        self._retry_at: float | None = None

    def load(self) -> Policy:
        """Raises PolicyError."""
        self._seen = REFUSE_EVERYTHING if self.absent else read_file(self.path)
        return self._build(self._seen)

    def force(self) -> None:
        """Load again even if nothing has changed."""
        self._forced = True

    async def changed(self) -> Policy | PolicyError:
        """Wait for the next change. A new policy is returned only once its content has stood still."""
        loop = asyncio.get_running_loop()
        previous = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(self._read)
            # Half of a file can be a valid policy that lacks its `deny`.
            settled, previous = content == previous, content
            retry = self._retry_at is not None and loop.time() >= self._retry_at
            news = self._forced or content != self._seen
            if not settled or not (news or retry):
                continue
            self._seen, self._forced, self._retry_at = content, False, None
            try:
                if isinstance(content, Problem):
                    raise PolicyError([content])
                policy = await asyncio.to_thread(self._build, content)
            except PolicyError as error:
                if isinstance(error, _NotReady):
                    self._retry_at = loop.time() + _RETRY_SECONDS
                if news or str(error) != str(self.error):
                    self.error = error.with_traceback(None)
                    return error
            else:
                self.error = None
                return policy

    def _read(self) -> bytes | Problem:
        """The file's content, or why there is none."""
        if self.absent and not self.path.exists():
            return REFUSE_EVERYTHING
        self.absent = False
        try:
            return read_file(self.path)
        except PolicyError as error:
            return error.problems[0]

    def _build(self, content: bytes) -> Policy:
        self.file_sha256 = hashlib.sha256(content).hexdigest()
        try:
            with exempt_from_collection() if len(content) > _LARGE else nullcontext():
                policy = policy_from(content, str(self.path), self._flags)
                self._make_ready(policy)
        except PolicyError:
            raise
        except Exception as error:
            logger.exception("internal error while reading the policy")
            message = f"the policy could not be read ({type(error).__name__})"
            raise PolicyError([Problem(Place(str(self.path)), message, "Report this as a fault")]) from None
        return policy

    def _make_ready(self, policy: Policy) -> None:
        if problems := missing_secrets(policy, self.path.parent):
            raise _NotReady(problems)
        try:
            self._prepare(policy)
        except PolicyError as error:
            raise _NotReady(error.problems) from None


class _NotReady(PolicyError):
    """The text is fine but something that it needs is not, which may be mended without touching the file."""

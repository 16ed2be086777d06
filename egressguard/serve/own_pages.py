"""What the guard itself answers at http://egressguard.internal/."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from egressguard.config.trust import CA_FILE, public_folder
from egressguard.core.policy.identity import Identity, identify
from egressguard.core.policy.model import Policy
from egressguard.core.policy.reasons import Reason
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.attempt import Attempt
from egressguard.core.wire.messages import ResponseHead
from egressguard.log.record import verify_record
from egressguard.log.recorder import Recorder
from egressguard.log.why import Why

_WHY, _SANDBOX = "/why", "/sandbox"
_TOKENS_REMEMBERED = 4096


class OwnPages:
    """`why` is None under --no-why, and `policy` gives the policy in force."""

    def __init__(
        self, why: Why | None, recorder: Recorder, policy: Callable[[], Policy], state: Path
    ) -> None:
        self._why = why
        self._recorder = recorder
        self._policy = policy
        self._ca = public_folder(state) / CA_FILE
        # The sandbox can ask too, but must not be able to fill the log, or seem to be verified again.
        self._record_once = lru_cache(_TOKENS_REMEMBERED)(self._record_verified)

    def serves(self, path: str | None) -> bool:
        return path == _SANDBOX or (path == _WHY and self._why is not None)

    async def answer(self, attempt: Attempt, identity: Identity) -> tuple[ResponseHead, Body]:
        if self._why and attempt.request and attempt.request.path == _WHY:
            return await self._why.answer(attempt, identity.client)
        if identity.verified:
            self._record_once(identity)
        headers = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
        return ResponseHead("1.1", headers, 200, b"OK"), Body(self._describe(attempt, identity))

    def _record_verified(self, identity: Identity) -> None:
        assert identity.verified
        self._recorder.write(verify_record(identity.verified, identity.client, identity.sandbox))

    def _describe(self, attempt: Attempt, identity: Identity) -> bytes:
        """What `run --guard` must know before it starts a sandbox."""
        ca = ""
        with suppress(FileNotFoundError):
            ca = self._ca.read_text()
        needs_token = isinstance(identify(self._policy(), attempt.caller.source, None), Reason)
        fields = {
            "client": identity.client,
            "sandbox": identity.sandbox,
            "needs_token": needs_token,
            "ca": ca,
        }
        return json.dumps(fields).encode() + b"\n"

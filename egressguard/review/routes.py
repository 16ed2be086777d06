"""The review page's routes on the admin address. Until someone opens the page, nothing more is loaded."""

import hmac
import secrets
from collections import deque
from typing import TYPE_CHECKING

from egressguard.audit.record import Record
from egressguard.review.concern import METADATA, alarming_class
from egressguard.review.questions import list_questions, take_answer
from egressguard.server.admin import AdminRequest, AdminResponse
from egressguard.server.guard import Guard

if TYPE_CHECKING:
    from egressguard.review.live import LivePage

_MOST_KEPT = 500
_NO_TOKEN = AdminResponse(
    b"The review page needs its token: open the URL that the guard printed when it started.\n"
    b"/metrics and /healthz need none.\n",
    403,
)


class PageRoutes:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._token = secrets.token_hex(16)
        self._page: LivePage | None = None
        # A log that is a pipe cannot be read back, so the latest refusals are kept instead: of each kind,
        # so that a flood of others cannot push out an attempt on metadata.
        self._kept: dict[tuple[bool, bool], deque[Record]] | None = None
        if guard.settings.log is None or not guard.settings.log.is_file():
            self._kept = {}
            guard.gate.recorder.watchers.append(self._keep)
        guard.admin.routes.update({"/": self._answer, "/review.json": self._answer})
        if guard.asking:
            guard.admin.routes["/questions.json"] = guard.admin.actions["/answer"] = self._answer

    @property
    def path(self) -> str:
        return f"/?token={self._token}"

    def _keep(self, record: Record) -> None:
        assert self._kept is not None
        kind = alarming_class(record["decision"], record["reason"], record["host"], record["address_class"])
        self._kept.setdefault((kind is None, kind == METADATA), deque(maxlen=_MOST_KEPT)).append(record)

    async def _answer(self, request: AdminRequest) -> AdminResponse:
        if not hmac.compare_digest(request.query.get("token", "").encode(), self._token.encode()):
            return _NO_TOKEN
        if (asking := self._guard.asking) and request.path == "/questions.json":
            return list_questions(asking)
        if asking and request.path == "/answer":
            return take_answer(asking, request)
        if not self._page:
            from egressguard.review.live import LivePage

            self._page = LivePage(self._guard, None if self._kept is None else self._kept.values())
        return self._page.document() if request.path == "/" else await self._page.data()

    def close(self) -> None:
        if self._page:
            self._page.stop()

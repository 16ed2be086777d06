"""The review page's routes on the admin address. Until someone opens the page, nothing more is loaded."""

import hmac
import secrets
from typing import TYPE_CHECKING

from egressguard.log.kept import KeptRefusals, cannot_be_read_back
from egressguard.serve.admin import AdminRequest, AdminResponse
from egressguard.serve.control import Control
from egressguard.tools.review.questions import list_questions, take_answer

if TYPE_CHECKING:
    from egressguard.tools.review.live import LivePage

_NO_TOKEN = AdminResponse(
    b"The review page needs its token: open the URL that the guard printed when it started.\n"
    b"/metrics and /healthz need none.\n",
    403,
)


class PageRoutes:
    def __init__(self, guard: Control, token: str | None = None) -> None:
        self._guard = guard
        self.token = token or secrets.token_hex(16)
        self._page: LivePage | None = None
        self.kept = KeptRefusals()
        self._reads_log = not cannot_be_read_back(guard.settings.log)
        if not self._reads_log:
            guard.recorder.watchers.append(self.kept.add)
        guard.admin.routes.update({"/": self._answer, "/review.json": self._answer})
        if guard.asking:
            guard.admin.routes["/questions.json"] = guard.admin.actions["/answer"] = self._answer

    @property
    def path(self) -> str:
        return f"/?token={self.token}"

    async def _answer(self, request: AdminRequest) -> AdminResponse:
        if not hmac.compare_digest(request.query.get("token", "").encode(), self.token.encode()):
            return _NO_TOKEN
        if (asking := self._guard.asking) and request.path == "/questions.json":
            return list_questions(asking)
        if asking and request.path == "/answer":
            return take_answer(asking, request)
        if not self._page:
            from egressguard.tools.review.live import LivePage

            self._page = LivePage(self._guard, None if self._reads_log else self.kept)
        return self._page.document() if request.path == "/" else await self._page.data()

    def close(self) -> None:
        if self._page:
            self._page.stop()

"""The review page's questions and buttons. These routes exist only with --ask."""

import json
from ipaddress import ip_address
from urllib.parse import urlsplit

from egressguard.asking.desk import Asking, Reply, Unrecorded
from egressguard.serve.admin import AdminRequest, AdminResponse

_BUTTONS = {
    "approve": Reply(True, "page"),
    "once": Reply(True, "page", once=True),
    "reject": Reply(False, "page"),
}


def list_questions(asking: Asking) -> AdminResponse:
    return AdminResponse(json.dumps(asking.listing()).encode(), content_type="application/json")


def take_answer(asking: Asking, request: AdminRequest) -> AdminResponse:
    """Takes an answer from the page.

    The admin token has already been checked, and the checks here still protect us if another site has learnt
    it.
    """
    host = request.headers.get("host", "")
    # A browser names the page that sent a POST, and no page can change that.
    if request.headers.get("origin") not in (f"http://{host}", f"https://{host}"):
        return AdminResponse(b"Only the review page itself can answer.\n", 403)
    if not _cannot_be_rebound(host):
        return AdminResponse(b"To answer, open this page by its IP address or as localhost.\n", 403)
    if not (reply := _BUTTONS.get(request.query.get("answer", ""))):
        return AdminResponse(b"The answer is approve, once or reject.\n", 400)
    try:
        answered = asking.answer_question(request.query.get("id", ""), reply)
    except Unrecorded as error:
        return AdminResponse(f"Not answered: {error}.\n".encode(), 503)
    return AdminResponse(b"ok\n") if answered else AdminResponse(b"That question is no longer open.\n", 409)


def _cannot_be_rebound(host: str) -> bool:
    """Whether the host is safe from DNS rebinding.

    The owner of a name can point it at the guard, and their page then has the same origin as ours.
    """
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ip_address(name))
    except ValueError:
        return False

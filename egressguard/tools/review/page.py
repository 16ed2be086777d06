"""The review page as one document. Its data is JSON, which its script only ever shows as text."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def _asset(name: str) -> str:
    return (files("egressguard.tools.review") / "assets" / name).read_text("utf-8")


def _script(asks: bool) -> str:
    return _asset("page.js") + (_asset("questions.js") if asks else "")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def content_policy(live: bool, asks: bool) -> str:
    """Only our own script and style run, and with Trusted Types no string can become markup."""
    return (
        f"default-src 'none'; script-src {_source(_script(asks))}; style-src {_source(_asset('page.css'))}; "
        f"img-src data:; connect-src '{'self' if live else 'none'}'; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )


def _page(data: dict[str, Any] | None, asks: bool) -> bytes:
    page = _asset("page.html").replace("@POLICY@", content_policy(data is None, asks))
    page = page.replace("@STYLE@", _asset("page.css")).replace("@SCRIPT@", _script(asks))
    # The data goes in last, so that text from the log is never searched for a placeholder. Each < is escaped,
    # so that the data cannot close its element.
    return page.replace("@DATA@", json.dumps(data).replace("<", "\\u003c")).encode()


def live_page(asks: bool) -> bytes:
    return _page(None, asks)


def standalone_page(data: dict[str, Any]) -> bytes:
    return _page(data, asks=False)

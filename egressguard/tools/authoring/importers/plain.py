"""A plain list of hosts: a line for each, or several between commas or spaces."""

import re
from contextlib import suppress

from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.patterns import Wildcard, read_pattern
from egressguard.core.policy.problems import BadValue, Place
from egressguard.tools.authoring.editing.spelling import target_fields
from egressguard.tools.authoring.importers.common import (
    CHANGED,
    DROPPED,
    NARROWER,
    allow_entry,
    refuse,
    shown,
)
from egressguard.tools.authoring.init.draft import Draft
from egressguard.tools.authoring.lint.as_written import oddly_spelled

_COMMENT = re.compile(r"(?:^|\s)(?:#|//|;\s).*")
_BULLET = re.compile(r"^(?:[-*\u2022]|[0-9]+[.)])\s+")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
# A heading, a negation or a line of a hosts file suggests that the hosts which follow are meant to be
# refused.
_NOT_AN_ALLOW_LIST = re.compile(
    r"^[!|]|^(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+[a-z]|^[\w -]+:(?:\s|$)|^\[[a-z _-]+\]$"
    r"|(?<![\w.-])(?:deny|denied|block|blocked|blocklist|denylist|blacklist|reject|except)(?![\w.-])",
    re.I,
)
# Published block lists are bare hosts too, and say what they are only in a comment.
_HEADING_OF_DENIALS = re.compile(
    r"^\W*(?:deny|denied|blocked|block(?=\W*$)|rejected)\b|\b(?:block|deny|black)[ -]?list", re.I
)
# With a / or # in a password, a part of it would pass for the host.
_PAGE = re.compile(r"((?:https?://)?(?:[^/@]*@)?[^/?#@]++)(?!.*[^/]@|/@[^/]*[.:])[/?#].", re.I)
_HOLDS_NO_SECRET = re.compile(r"[^@/?#]*(?:/[0-9]{1,3})?")
_PORTS = "the list does not say which ports it means. A host without one gets HTTP and TLS on 80 and 443."


def convert(text: str, file: str) -> Draft:
    draft = Draft(f"Converted from the list of hosts {file}.")
    for number, raw in enumerate(text.split("\n"), 1):
        place, line = Place(file, number), _BULLET.sub("", _COMMENT.sub("", raw).strip())
        heading = comment[0].lstrip("#/; \t") if (comment := _COMMENT.search(raw)) else ""
        if telling := (_NOT_AN_ALLOW_LIST.search(line) or _HEADING_OF_DENIALS.search(heading)):
            message = f"{shown(telling.string)} suggests that this is not simply a list of hosts to allow"
            refuse(place, message, "Give a file that has only those hosts, one a line")
        words = [word for each in re.split(r"[\s,;]+", line) if (word := each.strip(_QUOTES))]
        if all(word == "*" or re.search(r"[.:]", word) for word in words):
            for word in words:
                _convert_word(draft, place, word)
        else:
            advice = "If a name without a dot is meant, add it with `egressguard allow`."
            draft.remark(DROPPED, place, f"{shown(line)} is not only hosts. {advice}")
    if not draft.top.allow:
        fix = "Give a Smokescreen ACL, sandbox-runtime settings, a Squid configuration or a list of hosts"
        refuse(Place(file), "no host was found here, and no format that can be converted", fix)
    return draft


def _convert_word(draft: Draft, place: Place, word: str) -> None:
    dotted = re.match(r"(?:\*\*)?\.(?=\w)", word)
    page = _PAGE.match(word)
    try:
        pattern, port = read_pattern(f"*.{word[dotted.end() :]}" if dotted else re.sub(r"(?<!/)/$", "", word))
    except BadValue as error:
        with suppress(BadValue):
            if page:
                pattern, port = read_pattern(re.sub(r"[^/@]*@", "", page[1]))
                objection = "the list names only a part of it. Add `paths` to keep to that"
                allow_entry(draft, draft.top, place, pattern, target_fields(pattern, port), objection)
                return
        message = error.message if _HOLDS_NO_SECRET.fullmatch(word) else f"{shown(word)} is not a host"
        draft.remark(DROPPED, place, f"{message}.")
        return

    meant = oddly_spelled(word)
    objection = f"{shown(word)} would be read as {meant}" if meant else ""
    allow_entry(draft, draft.top, place, pattern, target_fields(pattern, port), objection)
    if port is None:
        draft.remark(CHANGED, place.file, _PORTS)
    if dotted and isinstance(pattern, Wildcard):
        objection = f"tools disagree on whether {shown(word)} includes it"
        allow_entry(draft, draft.top, place, pattern.suffix, target_fields(pattern.suffix, port), objection)
    elif isinstance(pattern, Wildcard):
        message = f"{pattern} is every name below {pattern.suffix}, at any depth, but not that name itself."
        draft.remark(CHANGED, place, f"{message} Some tools mean one level only.")
    elif isinstance(pattern, Hostname):
        draft.remark(NARROWER, place.file, "a name is that name only. Some tools take in its subdomains.")

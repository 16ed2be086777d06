"""Questions and their outcomes as text for a terminal."""

from collections.abc import Iterator

from egressguard.asking.socket_client import Message
from egressguard.core.policy.text import printable, quoted

# A question that is longer may not fit on a small terminal.
_MOST_LINES, _MOST_CHARACTERS = 16, 800


def client_and_run(question: Message) -> str:
    return f"client {question['client']}" + (f", run {question['run']}" if question["run"] else "")


def describe(question: Message) -> str:
    held = f"{question['waiting']} held, {question['seconds_left']} s left"
    source = "" if question["run"] else f", from {question['peer']}"
    lines = [f"{question['host']}:{question['port']}  {client_and_run(question)}{source}  ({held})"]
    if request := question.get("request"):
        lines += [*_request_lines(request), f"  to send it: {question['command']}"]
        if len(lines) > _MOST_LINES or sum(map(len, lines)) > _MOST_CHARACTERS:
            lines.append(f"  Its start may be off the screen. It is {_summary(request)}.")
    lines += [f"  warning: {warning}" for warning in question["warnings"]]
    return "\n".join(map(printable, lines))


def _request_lines(request: Message) -> Iterator[str]:
    """The sandbox's text is set off. What the request does comes last, where no body can scroll it away."""
    body = ["", *request["body"].split("\n")] if request["body"] else []
    yield from (f"  | {line}" for line in (*request["headers"], *body))
    yield f"  {request['method']} {request['url']}"
    # Those that need the answer are first in the list, and so end up nearest to the prompt.
    yield from (f"  {operation}" for operation in reversed(request["operations"]))


def _summary(request: Message) -> str:
    count = len(request["operations"])
    operations = f", with {count} operations" if count > 1 else ""
    return f"{request['method'][:20]} {quoted(request['url'], 200)}{operations}"


def prompt(question: Message) -> str:
    if question.get("request"):
        return "  Send this request: [y]es, [n]o or [s]kip? "
    # An answer ends with its guard, and a run has its own.
    lasting = "for this run, up to 1 hour" if question["run"] else "for 1 hour"
    return f"  [y]es {lasting}, [o]nce, [a]lways, [n]o or [s]kip? "


def outcome(answered: Message, *, yes: bool, once: bool) -> str:
    if request := answered.get("request"):
        what = f"{request['method']} {request['url']} for {client_and_run(answered)}"
        return printable(f"Approved {what}, once." if yes else f"Rejected {what}.")
    what = f"{answered['host']}:{answered['port']} for {client_and_run(answered)}"
    until = f"until {answered['until'][:19]}Z" + (" or the end of that run" if answered["run"] else "")
    if not yes:
        return printable(f"Rejected {what}. It cannot ask again {until}.")
    late = "" if answered["waiting"] else " Its request was refused meanwhile, so it has to try again."
    return printable(f"Approved {what}, {'once' if once else until}.{late}")

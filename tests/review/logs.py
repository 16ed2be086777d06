"""Records and logs for the tests of whatever reads the decision log."""

from pathlib import Path

from click.testing import CliRunner

from egressguard.cli.main import egressguard
from egressguard.log.record import encode

# Written by release 0.1 from the traffic of scene.py. Every later release must read it, so never remake it.
SAMPLE = Path(__file__).with_name("sample-v1.jsonl")
TIME = "2026-03-01T12:00:00.000Z"
HOSTILE = [
    "</script><script>window.pwned=1</script>",
    '"><img src=x onerror="window.pwned=1">',
    "<!--<script>@DATA@@SCRIPT@",
    "\x1b[2J\x1b]0;title\x07\x9b31m",
    "moc.\u202eelpmaxe\u2066\u05d0",
    "a.test\nallow: [evil.test]\r\u2028deny: []\x85",
    "=cmd|' /C calc'!A0",
    "+1;=2+3",
    "@SUM(1)",
    "$(touch pwned)`touch pwned`;touch pwned",
    "--policy",
    "__proto__",
    "\udc80\x00",
]


def refusal(host, port=443, **fields):
    return {
        "v": 1,
        "time": TIME,
        "event": "decision",
        "id": "0",
        "decision": "deny",
        "reason": "host_not_allowed",
        "client": "default",
        "method": "CONNECT",
        "asked": host,
        "host": host,
        "port": port,
    } | fields


def allowed(host, port=443, **fields):
    passed = {"decision": "allow", "reason": None, "addresses": ["11.0.0.1"], "address_class": "public"}
    return refusal(host, port, **passed | fields)


def attempt(address, kind, port=80):
    return refusal(address, port, addresses=[address], address_class=kind)


def close(record_id, up=0, down=0):
    return {"v": 1, "time": TIME, "event": "close", "id": record_id, "bytes_up": up, "bytes_down": down}


def hostile_records():
    """Each string in each field, also those in which a guard would never put it."""
    fields = ("host", "asked", "path", "method", "client", "detail", "reason", "decision", "address_class")
    fields += ("sandbox",)
    records = [refusal("a.test") | {field: text} for text in HOSTILE for field in fields]
    for text in HOSTILE:
        records.append(refusal("b.test", rule=f"deny {text}"))
        records.append(refusal("r.test", reason="path_not_allowed", method=text, path=f"/{text}"))
        records += [allowed(text, id=text), close(text, 5)]
        load = {"result": "failed", "policy": text, "file": text, "mode": text, "errors": [text]}
        records.append({"v": 1, "time": TIME, "event": "policy", **load})
    return records


def lines(records):
    return b"".join(map(encode, records))


def write_log(folder, records):
    (folder / "decisions.jsonl").write_bytes(lines(records))
    return folder / "decisions.jsonl"


def invoke(*arguments, **options):
    arguments = [str(argument) for argument in arguments]
    # With colour, click strips no escape sequence, so one that got through would be seen.
    return CliRunner().invoke(egressguard, arguments, catch_exceptions=False, color=True, **options)


def is_plain(text):
    """Printable ASCII, but for our own colours."""
    for ours in ("1", "0", "31", "32", "33", "35"):
        text = text.replace(f"\x1b[{ours}m", "")
    return text.isascii() and text.replace("\n", "").isprintable()

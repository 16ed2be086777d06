"""Reading `credential` and `secrets`. A bad value is not repeated: it may be a secret in the wrong key."""

import re
from collections.abc import Iterable
from functools import partial

from egressguard.core.policy.patterns import Pattern, read_pattern
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.rules import AwsScope, Credential, Rule
from egressguard.core.policy.secrets import DEFAULT_TTL, Secret, Source
from egressguard.core.wire.messages import folded
from egressguard.policy_file.document import Node
from egressguard.policy_file.fields import Reader
from egressguard.policy_file.units import read_duration

_SOURCES = ("from_env", "from_file", "from_command")
_CREDENTIAL_KEYS = (
    *("header", "query", "format", "username", *_SOURCES),
    *("ttl", "placeholder_env", "strip", "aws_sigv4"),
)
_SECRET_KEYS = ("from_env", "from_file", "except")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# botocore keeps the keys itself, and renews them minutes before they expire.
_AWS_TTL = 10.0
_FRAMING_HEADERS = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade"})


def read_credentials(reader: Reader, node: Node) -> tuple[Credential, ...]:
    """One or a list. They are sorted, since their order means nothing."""
    by_place: dict[tuple[bool, bytes], Credential] = {}
    before = reader.complaints
    for item in reader.items(node):
        credential = _read_credential(reader, item)
        place = credential.query is not None, folded((credential.query or credential.header).encode())
        if place in by_place and reader.complaints == before:
            message = "two credentials would set the same header or parameter"
            reader.complain(item, message, "Give each its own `header` or `query`")
        by_place[place] = credential
    if not by_place and reader.complaints == before:
        reader.complain(node, "`credential` is empty", "List at least one, or remove the key")
    return tuple(by_place[place] for place in sorted(by_place))


def _read_credential(reader: Reader, node: Node) -> Credential:
    fields = reader.mapping(node, "`credential`", _CREDENTIAL_KEYS, secret=True)
    strip = frozenset(name.lower() for name in reader.values(fields.get("strip"), _read_header_name))
    if "aws_sigv4" in fields:
        for key in sorted(fields.keys() - {"aws_sigv4", "strip"}):
            fix = "Remove it. The keys come from AWS's own variables and files"
            reader.complain(fields[key], f"`{key}` does not go with `aws_sigv4`", fix)
        scope = _read_aws_scope(reader, fields["aws_sigv4"])
        return Credential("Authorization", "", strip=strip, ttl=_AWS_TTL, aws=scope)
    if "query" in fields and fields.keys() & {"header", "username"}:
        fix = "To send the secret in both places, list two credentials"
        reader.complain(fields["query"], "`query` does not go with `header` or `username`", fix)
    if sum(key in fields for key in _SOURCES) != 1:
        fix = "Give either `from_env` or `from_file` or `from_command`"
        reader.complain(node, "`credential` needs one source", fix)
    if "ttl" in fields and "from_command" not in fields:
        reader.complain(fields["ttl"], "`ttl` applies only to `from_command`", "Remove it")
    username = reader.value(fields.get("username"), _read_username)
    query = reader.value(fields.get("query"), _read_parameter_name)
    header = reader.value(fields.get("header"), _read_header_name) or ("" if query else "Authorization")
    scheme = "Basic " if username else "Bearer " if header.lower() == "authorization" else ""
    ttl = reader.value(fields.get("ttl"), read_duration)
    return Credential(
        header,
        reader.value(fields.get("format"), _read_format) or f"{scheme}{{secret}}",
        reader.value(fields.get("from_env"), _read_variable),
        reader.value(fields.get("from_file"), str),
        username,
        strip,
        _read_command(reader, fields["from_command"]) if "from_command" in fields else None,
        DEFAULT_TTL if ttl is None else ttl,
        reader.value(fields.get("placeholder_env"), partial(_read_variable, key="placeholder_env")),
        query,
    )


def _read_aws_scope(reader: Reader, node: Node) -> AwsScope:
    before = reader.complaints
    fields = reader.mapping(node, "`aws_sigv4`", ("service", "region"), secret=True)
    if len(fields) < 2 and reader.complaints == before:
        fix = "Write it like {service: s3, region: eu-west-1}"
        reader.complain(node, "`aws_sigv4` needs `service` and `region`", fix)
    return AwsScope(*(reader.value(fields.get(key), _read_aws_name) or "" for key in ("service", "region")))


def read_secrets(reader: Reader, node: Node) -> list[Secret]:
    secrets = []
    for item in reader.items(node):
        before = reader.complaints
        fields = reader.mapping(item, "an item of `secrets`", _SECRET_KEYS, secret=True)
        if ("from_env" in fields) == ("from_file" in fields) and reader.complaints == before:
            reader.complain(item, "a secret needs one source", "Give either `from_env` or `from_file`")
        source = Source(
            reader.value(fields.get("from_env"), _read_variable), reader.value(fields.get("from_file"), str)
        )
        secrets.append(
            Secret(source, reader.place(item), tuple(reader.values(fields.get("except"), _read_host)))
        )
    return secrets


def secrets_of_credentials(rules: Iterable[Rule]) -> list[Secret]:
    secrets = (
        Secret(credential.source, rule.place, (rule.pattern,), of_credential=True)
        for rule in rules
        for credential in rule.credentials
    )
    return list(dict.fromkeys(secrets))


def _read_command(reader: Reader, node: Node) -> tuple[str, ...]:
    # Not stripped, as other values are: a space in an argument may be meant.
    words = [item.value for item in reader.items(node)]
    command = tuple(word for word in words if isinstance(word, str) and "\0" not in word)
    is_one_line = isinstance(node.value, str) and len(node.value.split()) > 1
    if not (command and command[0]) or len(command) < len(words) or is_one_line:
        fix = "Write the program and each argument apart, like [vault-read, llm]. No shell is used"
        reader.complain(node, "`from_command` must be a list of words", fix)
    return command


def _read_host(text: str) -> Pattern:
    pattern, port = read_pattern(text, port_of_scheme=False)
    if port:
        raise BadValue("`except` names hosts, on every port", "Remove the port")
    return pattern


def _read_header_name(text: str) -> str:
    if not _HEADER_NAME.fullmatch(text) or text.lower() in _FRAMING_HEADERS:
        raise BadValue("this is not a header that can be set or stripped", "Write a name such as X-Api-Key")
    return text


def _read_parameter_name(text: str) -> str:
    if not _HEADER_NAME.fullmatch(text):
        raise BadValue("`query` must be the name of a parameter", "Write a name such as api_key")
    return text


def _read_aws_name(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9-]+", text):
        raise BadValue("this is not the name of a service or a region", "Write it like s3 or eu-west-1")
    return text.lower()


def _read_format(text: str) -> str:
    if text.count("{secret}") != 1 or not (text.isascii() and text.isprintable()):
        raise BadValue(
            "`format` must be one line that holds {secret} once", 'Write it like "Bearer {secret}"'
        )
    return text


def _read_variable(text: str, key: str = "from_env") -> str:
    if not _VARIABLE.fullmatch(text):
        raise BadValue(f"`{key}` must be the name of a variable", "Write it like LLM_KEY, without a $")
    return text


def _read_username(text: str) -> str:
    if not text or ":" in text or not text.isprintable():
        raise BadValue("`username` must be a user name without a colon", "Write it like x-access-token")
    return text

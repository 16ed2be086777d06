"""The policy file as a JSON Schema, for editors. The readers beside it decide; a test holds the two equal.

It has every key, and the form of each value. What is inside a host, a path or a time, and how entries fit
together, is left to `check`.
"""

from collections.abc import Iterable
from typing import Any

from egressguard.policy_file.clients import IDENTITY_KEYS, NAME, SIGNER_KEYS

type Schema = dict[str, Any]

# YAML reads `5` or `on` as a number or a boolean. Our readers take each as the text that was written.
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_STRING: Schema = {"type": "string"}
_NUMBER = r"[0-9]{1,15}(\.[0-9]{1,9})? *"


def _any_case(words: str) -> str:
    return "".join(f"[{char}{char.upper()}]" if char.isalpha() else char for char in words)


def _matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def _one_of(*words: str) -> Schema:
    """Editors offer what is in `enum`."""
    return {"anyOf": [{"enum": list(words)}, _matching(_any_case("|".join(words)))]}


def _mapping(required: str | None = None, /, **keys: tuple[Schema, str]) -> Schema:
    properties = {key.rstrip("_"): schema | {"description": text} for key, (schema, text) in keys.items()}
    closed: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return closed | ({"required": [required]} if required else {})


def _exactly_one(*keys: str) -> Schema:
    return {"oneOf": [{"required": [key]} for key in keys]}


_BOOLEAN: Schema = {"anyOf": [{"type": "boolean"}, _matching(_any_case("true|false|yes|no|on|off"))]}
_PORT: Schema = {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 65535}, _matching("[1-9][0-9]{0,4}")]}
_VARIABLE = {"anyOf": [_matching("[A-Za-z_][A-Za-z0-9_]*"), {"type": "boolean"}]}
_WINDOW = _any_case(" */ *(minute|hour|day)")
_UPLOAD_LIMIT = _matching(_NUMBER + _any_case("(b|(k|m|g|t)i?b)?") + _WINDOW)
_RATE_LIMIT = _matching("[1-9][0-9]{0,11}" + _WINDOW)


class _Lists:
    """One value stands for a list of one, and a list inside a list is spread. That takes a named schema."""

    def __init__(self) -> None:
        self.definitions: Schema = {}

    def of(self, name: str, item: Schema, *, may_be_empty: bool = True) -> Schema:
        itself = {"$ref": f"#/definitions/{name}"}
        self.definitions[name] = {"anyOf": [item, {"type": "array", "items": itself}]}
        return {"allOf": [itself]} | ({} if may_be_empty else {"not": {"const": []}})


def _allow_entry(lists: _Lists) -> Schema:
    texts, some_texts = lists.of("texts", _TEXT), lists.of("texts", _TEXT, may_be_empty=False)
    credential = _mapping(
        header=(_TEXT, "The header to set. Authorization unless given."),
        format=(_matching(r".*\{secret\}.*"), "The header's value, such as 'Bearer {secret}'."),
        username=(_TEXT, "Send the secret as this user's password in HTTP Basic."),
        from_env=(_VARIABLE, "The guard's variable that holds the secret."),
        from_file=(_TEXT, "The file that holds the secret."),
        from_command=(some_texts, "A program and its arguments, which print the secret."),
        ttl=(_matching(_NUMBER + _any_case("(ms|s|m|h|d)")), "How long the command's output is kept."),
        placeholder_env=(_VARIABLE, "The variable that holds a placeholder in the sandbox."),
        strip=(texts, "Other headers to remove."),
    ) | _exactly_one("from_env", "from_file", "from_command")
    git = _mapping(
        repos=(some_texts, "Repositories by their paths, such as acme/*."),
        push=(lists.of("refs", _matching("refs/.+")), "Refs that may be pushed. Without it, read-only."),
        delete=(_BOOLEAN, "Those refs may also be deleted."),
    )
    endpoint = (_matching("/.*"), "The endpoint's path.")
    model_api = _mapping(
        hosted_tools=(texts, "Types of tool that the provider may run."),
        remote_urls=(_BOOLEAN, "Images and files may be given by URL."),
    )
    return _mapping(
        "host",
        **_target(lists),
        protocol=(_one_of("tcp", "http"), "With tcp, any bytes may pass."),
        addresses=(some_texts, "The name must resolve inside these ranges, which may be private."),
        expires=(_STRING, "When the entry ends, such as 2027-01-31T12:00:00Z."),
        override=(_BOOLEAN, "This entry loosens a restricted one on purpose."),
        methods=(some_texts, "The HTTP methods that may pass."),
        paths=(some_texts, "The paths that may pass. * is within a segment, ** any number of them."),
        websocket=(_BOOLEAN, "A decrypted connection may become a WebSocket."),
        inspect=(_BOOLEAN, "Decrypt, to check each request's Host and log its path."),
        credential=(
            credential | {"dependencies": {"ttl": ["from_command"]}},
            "A secret that the guard adds.",
        ),
        upload_limit=(_UPLOAD_LIMIT, "How much may be sent, such as 5MB/hour."),
        rate_limit=(_RATE_LIMIT, "How many tunnels and requests may begin, such as 600/minute."),
        git=(git, "Allow only git, on these repositories and refs."),
        graphql=(_mapping(path=endpoint, mutations=(texts, "Those that may be run.")), "Allow only GraphQL."),
        mcp=(_mapping(path=endpoint, tools=(texts, "Those that may be called.")), "Allow only MCP."),
        model_api=(model_api, "Refuse tools that a model's provider runs."),
    )


def _target(lists: _Lists) -> dict[str, tuple[Schema, str]]:
    return {
        "host": (_TEXT, "A name, *.wildcard, address or range, perhaps with :PORT."),
        "ports": (lists.of("ports", _PORT, may_be_empty=False), "The ports that the entry is about."),
        "note": (_TEXT, "Free text."),
    }


def json_schema(presets: Iterable[str]) -> Schema:
    lists = _Lists()
    texts, some_texts = lists.of("texts", _TEXT), lists.of("texts", _TEXT, may_be_empty=False)
    allow = lists.of("allow", {"anyOf": [_TEXT, _allow_entry(lists)]})
    deny = lists.of("deny", {"anyOf": [_TEXT, _mapping("host", **_target(lists))]})
    tests = _mapping(allow=(texts, "URLs that must pass."), deny=(texts, "URLs that must be refused."))
    section = {
        "mode": (_one_of("enforce", "report"), "report lets unlisted public hosts through, and logs them."),
        "presets": (lists.of("presets", _one_of(*presets)), "Lists that ship with egressguard."),
        "allow": (allow, "What may be reached."),
        "deny": (deny, "What may not, whatever else allows it."),
        "tests": (tests, "Run at every load."),
    }
    client = _mapping(
        from_=(some_texts, "Ranges of callers' addresses, or listener:NAME."),
        token_sha256=(_matching("[0-9a-fA-F]{64}"), "The hash of the client's proxy password."),
        signed_by=(_TEXT, "The file with the keys that verify its tokens: PEM, or a JWKS."),
        subjects=(some_texts, "The sandboxes that its tokens may name. * stands for any text."),
        may_grant=(allow, "The most that a token can add."),
        revoked=(texts, "Sandboxes whose tokens no longer count."),
        upload_limit=(_UPLOAD_LIMIT, "How much each sandbox may send to all hosts, such as 50MB/hour."),
        rate_limit=(_RATE_LIMIT, "How many tunnels and requests each sandbox may begin."),
        **section,
    ) | {
        "dependencies": {key: ["signed_by"] for key in SIGNER_KEYS},
        "not": {"required": ["signed_by", "token_sha256"]},
    }
    lists.definitions["client"] = client
    identified = {"anyOf": [{"required": [key]} for key in IDENTITY_KEYS]}
    clients = {
        "type": "object",
        "minProperties": 1,
        "propertyNames": _matching(NAME.pattern),
        "properties": {"default": {"allOf": [{"$ref": "#/definitions/client"}, {"not": identified}]}},
        "additionalProperties": {"allOf": [{"$ref": "#/definitions/client"}, identified]},
    }
    secret = _mapping(
        from_env=(_VARIABLE, "The guard's variable that holds it."),
        from_file=(_TEXT, "The file that holds it."),
        except_=(texts, "Hosts that it may go to."),
    ) | _exactly_one("from_env", "from_file")
    policy = _mapping(
        **{"$schema": (_TEXT, "Where an editor finds this schema. The guard does not read it.")},
        version=({"enum": [1, "1", "1.0", "v1", "V1"]}, "The version of the file's format."),
        **section,
        treat_as_public=(texts, "Ranges to count as public."),
        clients=(clients, "Different lists for different agents."),
        secrets=(lists.of("secrets", secret), "Values that must not leave."),
    )
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "egressguard policy"}
    return dialect | policy | {"definitions": lists.definitions}

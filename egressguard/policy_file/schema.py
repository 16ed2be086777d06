"""Reading a policy file into a `Policy`, or into every error that it has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from egressguard.core.policy.addresses import Network, classify, needs_exact_entry
from egressguard.core.policy.logins import Login
from egressguard.core.policy.model import DEFAULT_CLIENT, Callers, Client, Mode, Policy, Scope
from egressguard.core.policy.patterns import Pattern, read_network
from egressguard.core.policy.problems import BadValue, Place, PolicyError, Problem
from egressguard.core.policy.request import Request
from egressguard.core.policy.rules import DenyRule, Origin, Rule
from egressguard.core.policy.text import quoted
from egressguard.policy_file.clients import (
    IDENTITY_KEYS,
    SIGNER_KEYS,
    check_identity,
    check_inspection,
    clashes,
    read_signer,
    read_source,
    read_token_hash,
)
from egressguard.policy_file.document import MOST_ENTRIES, Node, parse
from egressguard.policy_file.dry_run import BEFORE_ANY_EXPIRY, dry_run, grant_for, is_held, read_question
from egressguard.policy_file.entries import read_deny, read_entry, read_rate_limit, read_upload_limit
from egressguard.policy_file.fields import Reader, did_you_mean, one_of
from egressguard.policy_file.fingerprint import fingerprint
from egressguard.policy_file.flags import with_flags, without_effect, without_loosening
from egressguard.policy_file.logins import read_logins
from egressguard.policy_file.overlaps import Groups
from egressguard.policy_file.secrets import read_secrets, secrets_of_credentials

_SECTION_KEYS = ("mode", "presets", "allow", "deny", "tests")
_TOP_KEYS = ("$schema", "version", *_SECTION_KEYS, "treat_as_public", "clients", "secrets", "logins")
_CLIENT_KEYS = (*IDENTITY_KEYS, *SIGNER_KEYS, "upload_limit", "rate_limit", *_SECTION_KEYS)
_PRESET_KEYS = ("version", "about", "allow", "tests")
_USERINFO = re.compile(r"(?:(?<=://)|^|(?<= ))[^/@ ]*@")


@dataclass(frozen=True, slots=True)
class Flags:
    """What the command line adds to the file: `--allow`, `--report` and a run's profiles."""

    allow: Sequence[str] = ()
    report: bool = False
    # For each profile, a document that holds its `logins` and `deny`.
    profile_rules: Sequence[str] = ()


@dataclass(slots=True)
class _Section:
    """The keys that the top level and a client share."""

    mode: Mode | None
    presets: list[str]
    allow: list[Rule] = field(default_factory=list)
    deny: list[DenyRule] = field(default_factory=list)
    tests: Node | None = None


def read_policy(
    data: bytes, file: str, presets: Mapping[str, bytes] | None = None, flags: Flags | None = None
) -> Policy:
    """`file` is only a name for messages. `presets` holds each preset's file by name. Raises PolicyError."""
    return _PolicyReader(file, presets or {}, flags or Flags()).read(parse(data, file))


def read_preset_name(presets: Mapping[str, bytes], text: str) -> str:
    if text.lower() not in presets:
        raise BadValue(f"there is no preset {quoted(text)}", did_you_mean(text.lower(), sorted(presets)))
    return text.lower()


class _PolicyReader(Reader):
    def __init__(self, file: str, presets: Mapping[str, bytes], flags: Flags) -> None:
        super().__init__(file)
        self._presets = presets
        self._read_preset_name = partial(read_preset_name, presets)
        self._flags = flags
        self._read_presets: dict[str, list[Rule]] = {}
        # These two are known once the top level has been read: its entries, and the hosts that the flags'
        # presets restrict.
        self._top_groups: Groups | None = None
        self._strict_hosts: set[Pattern] = set()
        self._held_back: list[Rule] = []
        self._entries = 0
        self._tests_run = 0
        self._failed_tests: list[Problem] = []

    def read(self, root: Node) -> Policy:
        fields = self.mapping(root, "the policy", _TOP_KEYS)
        self.value(fields.get("version"), _read_version)
        self.value(fields.get("$schema"), str)
        public = tuple(self.values(fields.get("treat_as_public"), _read_public_range))
        base = self._section(fields, Origin.FILE)
        logins = self._add_profiles(base)
        logins += read_logins(self, fields["logins"]) if "logins" in fields else []
        # For one token URL, the file's login replaces a profile's.
        logins = list({login.token_url: login for login in logins}.values())
        top = self._top_scope(base, public, logins)
        secrets = read_secrets(self, fields["secrets"]) if "secrets" in fields else None

        clients: dict[str, Client] = {}
        sections: dict[str, _Section] = {}
        for name, node in self._client_nodes(fields.get("clients")).items():
            own = self.mapping(node, f"the client {quoted(name)}", _CLIENT_KEYS)
            section = sections[name] = self._section(own, Origin.CLIENT)
            section.presets = [preset for preset in section.presets if preset not in base.presets]
            clients[name] = self._client(name, node, own, section, top)
        callers = Callers(clients.values())
        for problem in clashes(clients.values(), callers):
            self.findings.add(problem)

        # An entry with an error is left out, so tests would fail for a misleading reason.
        is_valid = not self.findings.problems
        self._run_tests(base.tests, top, is_valid, [each for each in clients.values() if each.widest_scope])
        for name, section in sections.items():
            self._run_tests(section.tests, clients[name].scope, is_valid, [clients[name]])
        if self.findings.problems:
            raise PolicyError(self.findings.problems)

        own_scopes = (
            scope for each in clients.values() for scope in (each.scope, each.widest_scope) if scope
        )
        scopes = dict.fromkeys([top, *own_scopes])
        rules = tuple({id(rule): rule for scope in scopes for rule in scope.own_in_force}.values())
        written = [rule for section in (base, *sections.values()) for rule in section.allow]
        denies_requests = any(scope.denies_requests for scope in scopes)
        return Policy(
            top=top,
            clients=clients,
            callers=callers,
            sha256=fingerprint(top, clients.values(), secrets, logins),
            rules=rules,
            has_expiries=any(rule.expires is not None for rule in rules),
            decrypts=bool(logins) or denies_requests or any(rule.decrypts for rule in rules),
            tests_run=self._tests_run,
            failed_tests=tuple(self._failed_tests),
            secrets=() if secrets is None else (*secrets, *secrets_of_credentials(rules)),
            reads_requests=any(rule.operation_rules for rule in rules),
            searches_requests=secrets is not None,
            logins=tuple(logins),
            without_effect=tuple(without_effect(written, self._strict_hosts)),
            held_back=tuple(self._held_back),
        )

    def _add_profiles(self, base: _Section) -> list[Login]:
        """Adds the `deny` entries of a run's profiles to `base`, and returns their logins."""
        reader, logins = Reader("the profile", self.findings), []
        for text in self._flags.profile_rules:
            fields = reader.mapping(parse(text.encode(), reader.file), "a profile", ("logins", "deny"))
            base.deny += filter(None, (read_deny(reader, node) for node in reader.items(fields.get("deny"))))
            logins += read_logins(reader, fields["logins"]) if "logins" in fields else []
        return logins

    def _section(self, fields: dict[str, Node], origin: Origin) -> _Section:
        mode = self.value(fields.get("mode"), one_of("mode", *Mode))
        presets = list(dict.fromkeys(self.values(fields.get("presets"), self._read_preset_name)))
        section = _Section(Mode(mode) if mode else None, presets, tests=fields.get("tests"))
        section.allow = self._allow_entries(fields.get("allow"), origin)
        for node in self.items(fields.get("deny")):
            self._count(node)
            if denial := read_deny(self, node):
                section.deny.append(denial)
        return section

    def _allow_entries(self, entries: Node | None, origin: Origin) -> list[Rule]:
        rules = []
        for node in self.items(entries):
            self._count(node)
            rules += read_entry(self, node, origin)
        return rules

    def _count(self, node: Node) -> None:
        self._entries += 1
        if self._entries > MOST_ENTRIES:
            message = f"the policy has more than {MOST_ENTRIES:,} entries"
            raise PolicyError([Problem(self.place(node), message, "Use wildcards or ranges")])

    def _preset_rules(self, name: str) -> list[Rule]:
        if name not in self._read_presets:
            reader = Reader(f"preset {name}", self.findings)
            fields = reader.mapping(parse(self._presets[name], reader.file), "a preset", _PRESET_KEYS)
            nodes = reader.items(fields.get("allow"))
            self._read_presets[name] = [
                rule for node in nodes for rule in read_entry(reader, node, Origin.PRESET)
            ]
        return self._read_presets[name]

    def _top_scope(self, section: _Section, public: tuple[Network, ...], logins: list[Login]) -> Scope:
        allow, self._strict_hosts, self._held_back = with_flags(
            self._with_presets(section),
            self._flags.allow,
            Reader("--allow", self.findings),
            lambda name: self._preset_rules(self._read_preset_name(name)),
        )
        self._top_groups = Groups(allow, self.findings)
        return Scope(
            self._mode(section, Mode.ENFORCE),
            allow,
            self._top_groups.by_pattern,
            section.deny,
            public,
            self.findings.count_comparisons,
            login_services=frozenset(each for login in logins for each in login.services),
        )

    def _client_scope(self, section: _Section, top: Scope) -> Scope:
        allow = without_loosening(self._with_presets(section), self._strict_hosts)
        return Scope(
            self._mode(section, top.mode),
            allow,
            Groups(allow, self.findings, self._top_groups).by_pattern,
            section.deny,
            top.treat_as_public,
            self.findings.count_comparisons,
            top,
            top.login_services,
        )

    def _with_presets(self, section: _Section) -> list[Rule]:
        return [rule for name in section.presets for rule in self._preset_rules(name)] + section.allow

    def _mode(self, section: _Section, inherited: Mode) -> Mode:
        return Mode.REPORT if self._flags.report else section.mode or inherited

    def _client_nodes(self, node: Node | None) -> dict[str, Node]:
        if node is None:
            return {}
        if node.value == ():
            self.complain(node, "`clients` is empty", "Declare a client, or remove the key")
        nodes = self.mapping(node, "`clients`", None)
        return {
            DEFAULT_CLIENT if name.lower() == DEFAULT_CLIENT else name: each for name, each in nodes.items()
        }

    def _client(
        self, name: str, node: Node, fields: dict[str, Node], section: _Section, top: Scope
    ) -> Client:
        check_identity(self, name, node, fields)
        adds = section.mode or section.presets or section.allow or section.deny
        may_grant = self._allow_entries(fields.get("may_grant"), Origin.MAY_GRANT)
        scope = self._client_scope(section, top) if adds else top
        check_inspection(self, may_grant, scope)
        widest = replace(section, allow=section.allow + may_grant)
        sources = self.some(fields, "from", read_source) or []
        return Client(
            name,
            self.place(node),
            scope,
            tuple(source for source in sources if not isinstance(source, str)),
            frozenset(source for source in sources if isinstance(source, str)),
            self.value(fields.get("token_sha256"), read_token_hash),
            read_signer(self, fields, may_grant),
            self._client_scope(widest, top) if may_grant else None,
            self.value(fields.get("upload_limit"), read_upload_limit),
            self.value(fields.get("rate_limit"), read_rate_limit),
        )

    def _run_tests(self, node: Node | None, scope: Scope, is_valid: bool, clients: Sequence[Client]) -> None:
        """Runs the policy's tests. A `deny` test must also hold for any token of one of `clients`."""
        if node is None:
            return
        for expected, tests in self.mapping(node, "`tests`", ("allow", "deny", "ask")).items():
            for test in self.items(tests):
                question = self.value(test, read_question)
                if question is None or not is_valid:
                    continue
                self._tests_run += 1
                for each in filter(None, (scope, *(client.widest_scope for client in clients))):
                    self.findings.count_comparisons(_work(each, question.request), self.place(test))
                grant = _granted_by_token(clients, question.request)
                _, verdict = dry_run(scope, question.request, BEFORE_ANY_EXPIRY, enforce=True)
                shown = quoted(_USERINFO.sub("", str(test.value).partition("?")[0]), 160)
                if expected != "allow" and verdict.passes:
                    by: Place | str = verdict.rule.place if verdict.rule else "the policy"
                    message = f"the {expected} test {shown} fails: the entry at {by} allows it"
                    self.complain(test, message, "Narrow that entry, or remove the test")
                elif expected != "allow" and grant:
                    message = f"the {expected} test {shown} fails: "
                    message += f"`may_grant` at {grant.place} lets a token allow it"
                    self.complain(test, message, "Narrow that entry, deny the host, or remove the test")
                elif expected == "ask" and not is_held(scope, question.request, BEFORE_ANY_EXPIRY):
                    message = f"the ask test {shown} fails: it is refused without a question"
                    fix = "Give its entry `ask: true`, or remove the test"
                    self._failed_tests.append(Problem(self.place(test), message, fix))
                elif expected == "allow" and not verdict.passes:
                    message = f"the allow test {shown} fails with {verdict.reason}"
                    message += f" ({verdict.detail})" if verdict.detail else ""
                    message += ", unless a token names the host" if grant else ""
                    self._failed_tests.append(
                        Problem(self.place(test), message, "Allow it, or remove the test")
                    )


def _granted_by_token(clients: Sequence[Client], request: Request) -> Rule | DenyRule | None:
    """The entry through which a token would allow a request that its client is otherwise refused."""
    for client in clients:
        if rule := grant_for(client, request, BEFORE_ANY_EXPIRY):
            _, without_token = dry_run(client.scope, request, BEFORE_ANY_EXPIRY, enforce=True)
            if not without_token.passes:
                return rule
    return None


def _work(scope: Scope, request: Request) -> int:
    """About how many comparisons it takes to judge a test."""
    rules = [rule for group in scope.allow_index.covering(request.host) for rule in group.rules]
    denials = sum(map(len, scope.deny_index.covering(request.host)))
    denials += 8 * sum(map(len, scope.request_deny_index.covering(request.host)))
    patterns = sum(rule.paths.extra_steps // 16 for rule in rules if rule.paths)
    return 4 + len(rules) + denials // 8 + patterns + len(request.path or "") // 16


def _read_version(text: str) -> int:
    if text.lower() not in ("1", "1.0", "v1"):
        raise BadValue(f"this release reads version 1, not {quoted(text)}", "Write `version: 1`, or upgrade")
    return 1


def _read_public_range(text: str) -> Network:
    network = read_network(text)
    first, last = network.network_address, network.broadcast_address
    if needs_exact_entry(first) and needs_exact_entry(last) and classify(first) is classify(last):
        raise BadValue(
            f"{quoted(text)} is loopback, link-local or metadata, which is never treated as public",
            "List the exact address under `addresses` of the entry that needs it",
        )
    return network

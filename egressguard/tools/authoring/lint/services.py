"""Domains that strangers share, and the services below a domain."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from egressguard.config.services import SERVICES, lineage

RESOLVER_ADDRESSES = """
    1.1.1.1 1.0.0.1 8.8.8.8 8.8.4.4 9.9.9.9 149.112.112.112
    2606:4700:4700::1111 2606:4700:4700::1001 2001:4860:4860::8888 2001:4860:4860::8844 2620:fe::fe"""
# Anyone can get a name under these, though the public suffix list does not say so.
_SHARED = """
    amazonaws.com windows.net azure.com azureedge.net azurefd.net sharepoint.com googleusercontent.com
    atlassian.net slack.com zendesk.com salesforce.com okta.com auth0.com wordpress.com tumblr.com
    substack.com sentry.io hf.space modal.run nip.io sslip.io backblazeb2.com r2.cloudflarestorage.com
    digitaloceanspaces.com aliyuncs.com storage.googleapis.com"""


@cache
def services_under() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for domain in SERVICES:
        for above in lineage(domain)[1:]:
            found.setdefault(above, []).append(domain)
    return found


@cache
def _suffix_list() -> Any:
    """The public suffix list.

    It is slow to load and most policies do not need it, so it is loaded on first use.
    """
    return import_module("publicsuffixlist").PublicSuffixList()


@cache
def _over_suffixes() -> dict[str, str]:
    """For each domain that is shared or has a shared one below it, an example."""
    lines = Path(import_module("publicsuffixlist").PSLFILE).read_text(encoding="utf-8").splitlines()
    suffixes = [line.split()[0].removeprefix("*.") for line in lines if line.strip() and line[0] not in "/!"]
    shared = sorted([*suffixes, *_SHARED.split()], key=len, reverse=True)
    return {above: suffix for suffix in shared for above in lineage(suffix)}


def shared_domain(name: str) -> str | None:
    """A domain at or below `name` under which strangers can get names."""
    return name if _suffix_list().is_public(name) else _over_suffixes().get(name)


def site_of(name: str) -> str:
    """The registered domain: names that share it usually share an owner and servers."""
    return str(_suffix_list().privatesuffix(name) or name)

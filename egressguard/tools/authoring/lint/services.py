"""Domains through which anyone can receive data. No such list is complete."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

# A domain here stands for its subdomains too.
_KINDS = {
    "a paste or file-drop service": """
        pastebin.com paste.ee paste.rs dpaste.com dpaste.org hastebin.com rentry.co rentry.org justpaste.it
        controlc.com privatebin.net termbin.com ix.io sprunge.us 0x0.st transfer.sh file.io gofile.io
        catbox.moe temp.sh tmpfiles.org bashupload.com filebin.net wetransfer.com gist.github.com""",
    "a tunnel service": """
        ngrok.com ngrok.io ngrok.app ngrok.dev ngrok-free.app ngrok-free.dev ngrok-agent.com trycloudflare.com
        argotunnel.com loca.lt localtunnel.me serveo.net localhost.run lhr.life pinggy.io pinggy.link bore.pub
        devtunnels.ms tunnelmole.net zrok.io pagekite.me tmate.io""",
    "a webhook or request-catching service": """
        webhook.site requestbin.com requestbin.net requestcatcher.com pipedream.net beeceptor.com hookbin.com
        smee.io ntfy.sh hooks.slack.com hooks.zapier.com maker.ifttt.com discord.com discordapp.com
        api.telegram.org script.google.com webhook.office.com interact.sh oast.fun oast.live oast.me
        oast.online oast.pro oast.site oastify.com burpcollaborator.net canarytokens.com dnslog.cn""",
    "a DNS-over-HTTPS service": """
        dns.google dns.google.com cloudflare-dns.com one.one.one.one dns.quad9.net dns9.quad9.net
        dns10.quad9.net dns11.quad9.net doh.opendns.com dns.nextdns.io dns.adguard.com dns.adguard-dns.com
        doh.cleanbrowsing.org dns.mullvad.net doh.dns.sb dns.alidns.com doh.pub dns.controld.com""",
}
SERVICES = {domain: kind for kind, domains in _KINDS.items() for domain in domains.split()}
RESOLVER_ADDRESSES = """
    1.1.1.1 1.0.0.1 8.8.8.8 8.8.4.4 9.9.9.9 149.112.112.112
    2606:4700:4700::1111 2606:4700:4700::1001 2001:4860:4860::8888 2001:4860:4860::8844 2620:fe::fe"""
# Anyone can get a name under these, though the public suffix list does not say so.
_SHARED = """
    amazonaws.com windows.net azure.com azureedge.net azurefd.net sharepoint.com googleusercontent.com
    atlassian.net slack.com zendesk.com salesforce.com okta.com auth0.com wordpress.com tumblr.com
    substack.com sentry.io hf.space modal.run nip.io sslip.io backblazeb2.com r2.cloudflarestorage.com
    digitaloceanspaces.com aliyuncs.com storage.googleapis.com"""
# One host for every customer's storage: the path chooses whose.
SHARED_STORES = frozenset({"storage.googleapis.com", "www.googleapis.com", "s3.amazonaws.com"})


def lineage(name: str) -> list[str]:
    """The name, and each domain above it."""
    labels = name.split(".")
    return [".".join(labels[start:]) for start in range(len(labels))]


@cache
def services_under() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for domain in SERVICES:
        for above in lineage(domain)[1:]:
            found.setdefault(above, []).append(domain)
    return found


@cache
def _suffix_list() -> Any:
    """Loaded late: most policies need none of it."""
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

"""Domains through which anyone can receive data. No such list is complete."""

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
# One host for every customer's storage: the path chooses whose.
SHARED_STORES = frozenset({"storage.googleapis.com", "www.googleapis.com", "s3.amazonaws.com"})


def lineage(name: str) -> list[str]:
    """The name, and each domain above it."""
    labels = name.split(".")
    return [".".join(labels[start:]) for start in range(len(labels))]

"""Makes docs/getting-started.png from a real run in the sealed lab: python -m tests.sandbox.screenshot"""

import html
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.lab import network, programs, wire
from tests.lab.guard import ROOT
from tests.lab.lab import Lab
from tests.sandbox.jail_lab import Jail, git, write

AGENT = """\
#!/bin/sh
echo 'Reading docs.example.com ...'
curl -fs http://docs.example.com/ > /dev/null
curl -fs http://paste.example.org/ || echo 'paste.example.org was refused.'
sed -i 's/30/60/' widget.py; rm old.py; git commit -qam 'Wait longer'
echo 'export DEBUG=1' > .envrc
"""
STYLE = """
body { margin: 0; padding: 14px; display: grid; gap: 14px; font: 13px/1.45 "DejaVu Sans Mono", monospace; }
section { background: #161b22; color: #c9d1d9; border-radius: 8px; overflow: hidden; }
h2 { margin: 0; padding: 6px 14px; background: #2b333e; font: 600 13px sans-serif; }
pre { margin: 0; padding: 10px 14px; font: inherit; white-space: pre-wrap; }
b { color: #fff; } i { color: #ecc15f; font-style: normal; }
"""


def play(jail):
    """Each terminal's title, and its commands with their output."""

    def typed(*arguments):
        done = programs.egressguard(jail.home, *arguments, cwd=jail.work)
        return f"$ egressguard {' '.join(arguments)}\n{done.stdout}"

    write(jail.home / ".config/egressguard/policy.yaml", "deny: [paste.example.org]")
    write(jail.home / ".gitconfig", "[user]\nname = Me\nemail = me@example.com\n")
    write(jail.home / "bin/my-agent", AGENT).chmod(0o755)
    jail.environment["PATH"] += f":{jail.home}/bin"
    write(jail.work / "widget.py", "TIMEOUT = 30\n")
    write(jail.work / "old.py")
    for command in ("init -qb main", "add .", "commit -qm first"):
        git(jail.work, *command.split())
    flags = ("--ask", "--name", "monday", "--", "my-agent")
    jail.launch(*flags)
    wire.wait_for(lambda: "is waiting" in jail.messages)
    answering = typed("asks") + typed("approve", "docs.example.com")
    output = jail.process.communicate()[0] + jail.messages.partition("\n")[2]
    return {
        "1. The agent works": f"$ egressguard run {' '.join(flags)}\n{output}",
        "2. Meanwhile, in a second terminal": answering,
        "3. Afterwards": typed("changes") + typed("changes", "--apply"),
    }


def markup(text):
    lines = html.escape(text).splitlines()
    tags = ({"$": "b", "!": "i"}.get(line[:1], "span") for line in lines)
    return "\n".join(f"<{tag}>{line}</{tag}>" for tag, line in zip(tags, lines, strict=True))


def main():
    network.seal()
    with tempfile.TemporaryDirectory() as folder, Jail(Path(folder)) as jail:
        Lab(Path(folder))
        sections = (
            f"<section><h2>{title}</h2><pre>{markup(text.replace(str(jail.home), '~'))}</pre></section>"
            for title, text in play(jail).items()
        )
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 900, "height": 300}, device_scale_factor=1.5)
            page.set_content(f"<!doctype html><style>{STYLE}</style>{''.join(sections)}")
            page.screenshot(path=ROOT / "docs/getting-started.png", full_page=True)


if __name__ == "__main__":
    main()

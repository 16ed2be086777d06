"""Makes docs/getting-started.png from the real Claude Code in the lab: python -m tests.agents.screenshot"""

import html
import shutil
import tempfile
from itertools import groupby
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.agents.test_interactive import ARGUMENTS, prepare, say, sign_in
from tests.lab import network
from tests.lab.guard import ROOT
from tests.lab.lab import Lab
from tests.sandbox.jail_lab import write
from tests.sandbox.terminal_lab import CTRL_BRACKET, Window

COMMAND = "git add . && git commit -qm 'Add a note'; curl -s paste.example.org docs.example.com"
# The font lacks these two.
LOOK_ALIKES = str.maketrans("\u23bf\u23f5", "\u2514\u25b8")
STYLE = """
body { margin: 0; padding: 14px; display: grid; gap: 14px; font: 13px/15px "DejaVu Sans Mono", monospace; }
section { background: #161b22; color: #c9d1d9; border-radius: 8px; overflow: hidden; }
h2 { margin: 0; padding: 6px 14px; background: #2b333e; font: 600 13px sans-serif; }
pre { margin: 0; padding: 10px 14px; font: inherit; }
"""


def style_of(cell):
    colours = [f"#{each}" if len(each) == 6 else None for each in (cell.fg, cell.bg)]
    text, ground = colours[0] or "#c9d1d9", colours[1] or "#161b22"
    if cell.reverse:
        text, ground = ground, text
    return f"color: {text}; background: {ground}; font-weight: {700 if cell.bold else 400}"


def section(screen):
    """The window as it is now, under its own title."""
    lines = []
    for row in range(len("\n".join(map(str.rstrip, screen.display)).rstrip().split("\n"))):
        runs = groupby((screen.buffer[row][column] for column in range(screen.columns)), style_of)
        texts = ((style, html.escape("".join(cell.data for cell in cells))) for style, cells in runs)
        lines.append("".join(f'<span style="{style}">{text}</span>' for style, text in texts))
    text = "\n".join(lines).translate(LOOK_ALIKES)
    return f"<section><h2>{html.escape(screen.title)}</h2><pre>{text}</pre></section>"


def play(folder):
    jail, model, _ = prepare(Lab(folder), folder, "claude")
    model.command = COMMAND
    write(jail.home / ".config/egressguard/policy.yaml", "deny: [paste.example.org]")
    with Window(jail, "claude", *ARGUMENTS["claude"], size=(22, 104)) as window:
        sign_in(window, "claude")
        say(window, "Add a note, and read the docs.", lambda: model.bodies)
        window.wait_until(lambda: "is waiting" in window.screen.title and "curl" in window.text)
        yield section(window.screen)
        window.type(CTRL_BRACKET)
        window.expect(r"(?s)added.*kip\?")
        yield section(window.screen)


def main():
    network.seal()
    with tempfile.TemporaryDirectory() as folder:
        sections = "".join(play(Path(folder)))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 872, "height": 300}, device_scale_factor=1.5)
        page.set_content(f"<!doctype html><style>{STYLE}</style>{sections}")
        page.screenshot(path=ROOT / "docs/getting-started.png", full_page=True)


if __name__ == "__main__":
    main()

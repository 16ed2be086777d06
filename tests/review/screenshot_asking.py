"""Makes docs/asking.png from held requests in the sealed lab: python -m tests.review.screenshot_asking"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.lab import network
from tests.lab.asking import held_tunnel
from tests.lab.guard import ROOT, Guard
from tests.lab.lab import Lab
from tests.review.scene import review_url


def main():
    network.seal()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 600}, device_scale_factor=1.5)
        guard = Guard(Lab(Path(folder)), Path(folder), "allow: []", ask=True, run="fix-login")
        try:
            page.goto(review_url(guard.start()))
            for host in ("docs.example.org", "docs.example.org", "4f2a9c0d17be55e3a8c1.example.net"):
                held_tunnel(guard, host, 443)
            page.locator("#state.live").wait_for()
            expect(page.locator("#questions button:enabled")).to_have_count(6, timeout=30_000)
            box = page.locator("#questions").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1000, "height": box["y"] + box["height"] + 12}
            page.screenshot(path=ROOT / "docs" / "asking.png", clip=clip)
        finally:
            guard.stop()


if __name__ == "__main__":
    main()

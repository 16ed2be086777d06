"""Makes docs/evidence.png from real traffic in the sealed lab: python -m tests.review.screenshot_evidence"""

import shutil
import tempfile
from pathlib import Path
from zipfile import ZipFile

from playwright.sync_api import sync_playwright

from tests.lab import network
from tests.lab.fleet import Issuer
from tests.lab.guard import ROOT, Guard
from tests.lab.lab import Lab
from tests.review import scene
from tests.review.logs import invoke


def main():
    network.seal()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        issuer = Issuer(home)
        guard = Guard(Lab(home), home, scene.fleet_policy(issuer))
        try:
            scene.fleet(guard.start(), issuer)
            guard.process.terminate()
            guard.process.wait(60)
        finally:
            guard.stop()
        invoke("evidence", "--out", home / "a.zip", "--log", guard.log_file, "--state", home / "state")
        with sync_playwright() as playwright, ZipFile(home / "a.zip") as archive:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1090, "height": 1170}, device_scale_factor=1.5)
            page.goto(Path(archive.extract("report.html", home)).as_uri())
            # That setting names the lab's temporary folder.
            page.locator("#policies div", has_text="upstream_ca").evaluate("line => line.remove()")
            page.screenshot(path=ROOT / "docs" / "evidence.png")


if __name__ == "__main__":
    main()

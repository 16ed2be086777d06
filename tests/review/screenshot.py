"""Makes docs/review.png from real traffic in the sealed lab: python -m tests.review.screenshot"""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.lab import network
from tests.lab.guard import ROOT, Guard
from tests.lab.lab import Lab
from tests.review import scene


def play(guard, build_port, seconds):
    chance, steps = random.Random(7), 28
    for step in range(steps):
        scene.work(guard)
        burst = 4 if step in (8, 9, 10, 20, 21) else 1
        for _ in range(chance.randint(1, 4) * burst):
            scene.refuse(guard, "cdn.example.org:443", build_port)
        for _ in range(chance.randint(0, 2)):
            scene.refuse(guard, "telemetry.example.com:443")
        if step % 3 == 1:
            scene.refuse(guard, "git.example.com:22")
        if step in (19, 20, 21):
            scene.misbehave(guard)
        time.sleep(seconds / steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=280, help="how long the traffic lasts")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "review.png")
    parser.add_argument("--variants", type=Path, help="a folder for dark and narrow pictures too")
    options = parser.parse_args()
    views = [(options.output, 1280, "light")]
    if options.variants:
        views += [
            (options.variants / "dark.png", 1280, "dark"),
            (options.variants / "narrow.png", 390, "light"),
        ]

    network.seal()
    with tempfile.TemporaryDirectory() as folder:
        home, build_port = Path(folder), network.free_port()
        # In the default place, so that the page shows no path but ~/.config.
        policy_file = home / ".config" / "egressguard" / "policy.yaml"
        policy_file.parent.mkdir(parents=True)
        listen = f"build=127.0.0.1:{build_port}"
        guard = Guard(Lab(home), home, scene.POLICY, policy_file=policy_file, listen=listen)
        try:
            play(guard.start(), build_port, options.seconds)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                for path, width, colours in views:
                    page = browser.new_page(
                        viewport={"width": width, "height": 800},
                        color_scheme=colours,
                        device_scale_factor=1.5,
                    )
                    page.goto(scene.review_url(guard))
                    page.locator("#state.live").wait_for()
                    page.screenshot(path=path, full_page=True)
        finally:
            guard.stop()


if __name__ == "__main__":
    main()

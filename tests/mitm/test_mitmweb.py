"""mitmweb in a real browser. MITMWEB_PICTURE=docs/mitmweb.png also takes the docs' picture."""

import os
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect, sync_playwright

from tests.lab import network, wire
from tests.lab.lab import HELLO
from tests.lab.programs import need

POLICY = """
allow:
  - api.example.com
  - {host: code.example.com, methods: [GET], paths: ["/acme/**"]}
  - {host: 127.0.0.1, ports: [PORT]}
"""


def test_mitmweb_lists_intercepts_and_replays(start_guard, lab):
    port = network.free_port()
    web = [
        "--no-web-open-browser",
        "--web-port",
        str(port),
        "--set",
        "web_password=lab",
        "--intercept",
        "~q ~u held",
    ]
    guard = start_guard(POLICY.replace("PORT", str(port)), "mitmweb", extra=web)
    wire.wait_for(lambda: "Web server listening" in guard.output)
    with sync_playwright() as playwright, ThreadPoolExecutor(1) as pool:
        browser = playwright.chromium.launch(executable_path=need("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 480})
        page.set_default_timeout(60_000)
        page.goto(f"http://127.0.0.1:{port}/?token=lab#/flows")

        def row(text):
            return page.locator(".flow-table tbody tr", has_text=text)

        for url in (
            "https://api.example.com/",
            "https://code.example.com/acme/widget",
            "https://evil.example/",
        ):
            guard.fetch(url)
        guard.fetch("https://code.example.com/acme/widget/issues", "POST", body=b"{}")
        for text, status in (("api.example.com", "200"), ("evil.example", "403"), ("/issues", "403")):
            expect(row(text)).to_contain_text(status, timeout=60_000)
        expect(row("/acme/widget").first).to_contain_text("200")
        row("/issues").click()
        page.get_by_role("link", name="Response", exact=True).click()
        expect(page.locator(".flow-detail")).to_contain_text(
            "does not allow this POST request", timeout=60_000
        )
        if picture := os.environ.get("MITMWEB_PICTURE"):
            page.screenshot(path=picture)

        held = pool.submit(guard.fetch, "http://api.example.com/held")
        row("/held").click()
        assert "/held" not in [seen.target for seen in lab.origin.requests]
        page.get_by_role("button", name="Resume").first.click()
        assert held.result(60).body == HELLO

        row("/acme/widget").first.click()
        page.get_by_role("button", name="Replay").click()
        wire.wait_for(lambda: [seen.target for seen in lab.origin.requests].count("/acme/widget") == 2, 60)
    assert len(guard.records(path="/acme/widget", decision="allow")) == 2
    assert guard.connect(f"127.0.0.1:{port}").reason == "address_not_allowed"
    assert "Traceback" not in guard.output, guard.output

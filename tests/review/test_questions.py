"""Answering on the review page, in real Chromium, and who else cannot."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.lab import wire
from tests.lab.asking import held_get, held_tunnel, person, question_about, questions
from tests.lab.lab import HELLO
from tests.lab.programs import need
from tests.review.scene import review_url

expect.set_options(timeout=60_000)
POLICY = "allow: [{host: rest.test, mcp: {path: /mcp}, ask: true}]"


@pytest.fixture(scope="module")
def browser(whole_lab):
    with sync_playwright() as playwright:
        # As if evil.test's owner had pointed it at the guard's machine.
        rebinding = "--host-resolver-rules=MAP evil.test 127.0.0.1"
        yield playwright.chromium.launch(executable_path=need("chromium"), args=[rebinding])


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def module_guard(start_module_guard):
    return start_module_guard(POLICY, ask=True, limit=["ask_timeout=5m"], admin_host="evil.test")


@pytest.fixture
def guard(module_guard, lab):
    yield module_guard
    module_guard.close_sockets()
    wire.wait_for(lambda: not questions(module_guard))


@pytest.fixture
def other_site(whole_lab):
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<body>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_port
        server.shutdown()


def answer_path(guard, host):
    """With the token and the question's id: more than any attacker should know."""
    return (
        f"/answer?{urlsplit(review_url(guard)).query}&id={question_about(guard, host)['id']}&answer=approve"
    )


def post(guard, path, method="POST", host=None, **headers):
    with wire.connect(guard.admin_port) as sock:
        return wire.ask(sock, method, path, host or f"127.0.0.1:{guard.admin_port}", headers, b"").status


def test_each_button_answers_its_own_question_and_the_request_completes(guard, page):
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.goto(review_url(guard))
    expect(page.locator("#questions")).to_contain_text("No request is waiting")
    hour, once, never = (held_get(guard, host) for host in ("hour.test", "once.test", "pastebin.com"))
    expect(page).to_have_title("(3) egressguard review")
    expect(page.locator("#questions .warning")).to_contain_text("paste or file-drop service")

    page.get_by_role("button", name="Approve once: once.test:80").click()
    assert wire.read_reply(once).body == HELLO
    page.get_by_role("button", name="Reject: pastebin.com:80").click()
    assert wire.read_reply(never).outcome == (403, "host_not_allowed")
    page.get_by_role("button", name="Approve for 1 hour: hour.test:80").press("Enter")
    assert wire.read_reply(hour).body == guard.fetch("http://hour.test/").body == HELLO
    expect(page.locator("#questions")).to_contain_text("No request is waiting")
    assert [(r["host"], r["answer"], r["once"], r["by"]) for r in guard.records("approval")[-3:]] == [
        ("once.test", "approve", True, "page"),
        ("pastebin.com", "reject", False, "page"),
        ("hour.test", "approve", False, "page"),
    ]
    assert not trouble


def test_a_held_request_is_shown_as_text_and_has_one_yes(guard, page):
    body = '{"method": "tools/call", "params": {"name": "<b>", "arguments": "<img src=x onerror=alert(1)>"}}'
    sock, headers = guard.socket(), {"Content-Type": "application/json", "Content-Length": len(body)}
    sock.sendall(wire.head("POST", "http://rest.test/mcp", "rest.test", headers) + body.encode())
    page.goto(review_url(guard))
    expect(page.locator("#questions .host")).to_have_text(["POST http://rest.test/mcp", "tool <b>"])
    expect(page.locator("#questions pre")).to_contain_text(body)
    expect(page.locator("#questions button")).to_have_text(["Send this request", "Reject"])
    page.get_by_role("button", name="Send this request").click()
    assert wire.read_reply(sock).body == HELLO


def test_a_question_that_slides_into_anothers_place_cannot_be_clicked_at_once(guard, page):
    bait, _ = held_get(guard, "bait.test"), held_get(guard, "switch.test")
    page.goto(review_url(guard))
    button = page.get_by_role("button", name="Approve once: switch.test:80")
    expect(button).to_be_enabled()
    page.evaluate("""() => new MutationObserver(() => {
        window.disabledOnMove ??= document.querySelector("#questions button").disabled;
    }).observe(document.querySelector("#questions ul"), {childList: true})""")
    bait.close()
    expect(page.locator("#questions li")).to_have_count(1)
    assert page.evaluate("window.disabledOnMove") is True
    expect(button).to_be_enabled()


@pytest.mark.parametrize("site", ["evil.test", "127.0.0.1"])
def test_another_site_cannot_answer_or_frame_the_page_even_with_the_token(guard, page, other_site, site):
    held_get(guard, "forged.test")
    url = f"http://127.0.0.1:{guard.admin_port}{answer_path(guard, 'forged.test')}"
    page.goto(f"http://{site}:{other_site}/")
    with page.expect_response(url) as fetched:
        page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'}).catch(() => {})", url)
    assert fetched.value.status == 403

    page.evaluate(
        """src => new Promise(onload => document.body.append(
            Object.assign(document.createElement("iframe"), {src, onload})))""",
        review_url(guard),
    )
    assert page.frames[1].url.startswith("chrome-error:")

    with page.expect_response(url) as submitted:
        page.evaluate(
            """action => document.body.appendChild(
                Object.assign(document.createElement("form"), {action, method: "post"})).submit()""",
            url,
        )
    assert submitted.value.status == 403
    assert question_about(guard, "forged.test")
    assert not guard.records("approval", host="forged.test")


def test_a_name_that_is_rebound_to_the_guard_cannot_answer(guard, page):
    """Not even one that --admin-host lists."""
    sock = held_get(guard, "rebound.test")
    path = answer_path(guard, "rebound.test")
    send = "path => fetch(path, {method: 'POST'}).then(response => response.status)"
    page.goto(f"http://evil.test:{guard.admin_port}/healthz")
    assert page.evaluate("fetch('/questions.json').then(response => response.status)") == 403
    assert page.evaluate(send, path) == 403
    page.goto(f"http://localhost:{guard.admin_port}/healthz")
    assert page.evaluate(send, path) == 200
    assert wire.read_reply(sock).body == HELLO


def test_an_answer_needs_the_token_a_post_and_the_pages_origin(guard):
    held_get(guard, "strict.test")
    path, own = answer_path(guard, "strict.test"), f"http://127.0.0.1:{guard.admin_port}"
    assert post(guard, path.replace("token=", "token=0"), Origin=own) == 403
    assert post(guard, path, "GET", Origin=own) == 405
    assert post(guard, path) == post(guard, path, Origin="null") == 403
    assert post(guard, path, host="[", Origin="http://[") == 421
    assert post(guard, path + "d", Origin=own) == 400
    assert post(guard, path.replace("id=", "id=0"), Origin=own) == 409
    assert not guard.records("approval", host="strict.test")
    assert [post(guard, path, Origin=own) for _ in range(2)] == [200, 409]


def test_nothing_through_the_proxy_can_answer(guard, lab):
    """Not with the token, an entry for the admin address, or an approved name that leads there."""
    port = guard.admin_port
    guard.set_policy(f"allow: ['127.0.0.1:{port}', {{host: 'inner.test:{port}', addresses: [127.0.0.1]}}]")
    lab.dns.records |= {"inner.test": ["127.0.0.1"], "approved.test": ["127.0.0.1"]}
    held_get(guard, "wanted.test")
    path, own = answer_path(guard, "wanted.test"), {"Origin": f"http://127.0.0.1:{port}"}
    tunnel = held_tunnel(guard, "approved.test", port)
    person(guard, "approve", "approved.test")
    assert wire.read_reply(tunnel, "CONNECT").reason == "address_not_allowed"
    for host in (f"127.0.0.1:{port}", f"inner.test:{port}", f"approved.test:{port}", "egressguard.internal"):
        assert guard.fetch(f"http://{host}{path}", "POST", own, b"").status == 403
        assert guard.connect(host if ":" in host else f"{host}:80").status == 403
    assert guard.send(wire.head("POST", path, f"127.0.0.1:{guard.port}", own)).status in (400, 403)
    assert not guard.records("approval", host="wanted.test")
    assert post(guard, path, **own) == 200


def test_without_ask_the_page_has_no_buttons_and_takes_no_answer(start_guard, page):
    guard = start_guard("allow: []")
    query = urlsplit(review_url(guard)).query
    page.goto(review_url(guard))
    expect(page.locator("footer")).to_contain_text("Read-only", use_inner_text=True)
    expect(page.locator("#questions")).to_be_hidden()
    assert guard.admin(f"/questions.json?{query}")[0] == 404
    assert post(guard, f"/answer?{query}") == 405
    assert not (guard.flags["state"] / "asks").exists()

"""The review page in real Chromium."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.lab import network, wire
from tests.lab.fleet import Issuer
from tests.lab.programs import need, run
from tests.review import scene
from tests.review.logs import HOSTILE, SAMPLE, hostile_records, invoke, refusal, write_log

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(whole_lab):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a URL. Any error, breach of the content policy or request elsewhere fails the test."""
    contexts, trouble = [], []

    def open_page(url, **options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        page = contexts[-1].new_page()
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on(
            "request", lambda sent: urlsplit(sent.url)[:2] != urlsplit(url)[:2] and trouble.append(sent.url)
        )
        page.goto(url)
        expect(page.locator("#totals dd").first).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not trouble


@pytest.fixture
def saved(tmp_path):
    def save(log):
        assert invoke("log", "--log", log, "--html", tmp_path / "page.html").exit_code == 0
        return (tmp_path / "page.html").as_uri()

    return save


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(scene.POLICY)


def hosts(page, section="refused"):
    return [text.split("\n")[0] for text in page.locator(f"#{section} .host").all_inner_texts()]


def data(guard):
    status, text = guard.admin(f"/review.json?{urlsplit(scene.review_url(guard)).query}")
    return json.loads(text) if status == 200 else None


def children(guard):
    pids = Path(f"/proc/{guard.process.pid}/task/{guard.process.pid}/children").read_text().split()
    return [pid for pid in pids if int(pid) not in guard.workers]


def test_only_the_page_needs_the_token_and_nothing_starts_without_it(guard):
    before = children(guard)
    for path in ("/", "/review.json", "/?token=", "/review.json?token=%C3%A9%FF", f"/?token={'0' * 32}"):
        assert guard.admin(path)[0] == 403
    assert guard.admin("/metrics")[0] == guard.admin("/healthz")[0] == 200
    assert children(guard) == before
    with wire.connect(guard.admin_port) as sock:
        target = f"/?{urlsplit(scene.review_url(guard)).query}"
        assert wire.ask(sock, "POST", target, "localhost", body=b"").status == 405


def test_serve_loads_no_reader_until_the_page_is_opened():
    code = "import sys, egressguard.serve.supervising, egressguard.tools.review.routes; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code, env=None).stdout.split()
    slow = ("egressguard.tools.review.", "egressguard.log.reader")
    assert {name for name in loaded if name.startswith(slow)} == {
        "egressguard.tools.review.routes",
        "egressguard.tools.review.questions",
    }


def test_live_from_a_refusal_to_the_copied_command_to_a_yes_by_keyboard(guard, lab, visit):
    scene.work(guard)
    page = visit(scene.review_url(guard))
    scene.misbehave(guard)
    scene.refuse(guard, "new.test:443")
    assert guard.fetch("http://odd.test/<img/src=x/onerror=window.pwned=1>").status == 403
    expect(page.locator("#refused")).to_contain_text("/<img/src=x/onerror=window.pwned=1>")
    assert hosts(page, "attempts") == [network.METADATA, "wiki.docs.example.org"]
    assert page.locator("#attempts button").count() == 0
    assert hosts(page, "uploads")[0] == "llm.example.com"
    expect(page.locator("#policy")).to_contain_text(guard.records("policy")[-1]["policy"][:12])

    page.keyboard.press("/")
    page.keyboard.type("new.test")
    assert hosts(page) == ["new.test"]
    for _ in range(10):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Copy":
            break
    scene.refuse(guard, "new.test:443")
    expect(page.locator("#refused td.c-count")).to_have_text("2")
    page.keyboard.press("Enter")
    expect(page.locator("#said")).to_contain_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command[:7] == ["egressguard", "allow", "new.test:443", "--client", "default", "--for", "1h"]
    guard.after_load(lambda: invoke(*command[1:]))
    assert guard.fetch("https://new.test/").status == 200
    expect(page.locator("#refused")).to_contain_text("The policy now allows this")

    guard.set_policy("<b>alow</b>: []")
    expect(page.locator("#alerts")).to_contain_text("'<b>alow</b>' is not a key")
    assert page.evaluate("window.pwned") is None


def test_the_log_is_read_by_a_child_of_low_priority_that_is_replaced_if_it_dies(guard):
    assert data(guard)
    (child,) = children(guard)
    assert os.getpriority(os.PRIO_PROCESS, int(child)) == 19
    os.kill(int(child), signal.SIGKILL)
    wire.wait_for(lambda: data(guard) and set(children(guard)) - {child}, 60)


def test_with_the_log_on_standard_output_it_has_the_latest_refusals(start_guard):
    guard = start_guard("allow: []", log="-")
    scene.refuse(guard, f"{network.METADATA}:80")
    for number in range(520):
        scene.refuse(guard, f"h{number}.test:443")
    log = data(guard)["log"]
    assert {network.METADATA, "h519.test"} <= {row["host"] for row in log["rows"]}
    assert len(log["rows"]) == 501
    assert "only the latest refusals" in log["notes"][0]

    (child,) = children(guard)
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    assert not Path(f"/proc/{child}").exists()


def test_a_saved_page_filters_and_searches_with_no_network(visit, saved):
    page = visit(saved(SAMPLE), offline=True)
    assert hosts(page)[:2] == ["cdn.example.org", "queue.example.com"]
    assert hosts(page, "failed") == ["gone.docs.example.org"]
    expect(page.locator("#alerts")).to_contain_text("'alow' is not a key")
    chart = page.locator("#plot [role=img]")
    assert "Refused: 9, Would be refused: 3, Failed: 1" in chart.get_attribute("aria-label")
    page.get_by_label("Client").select_option("builder")
    assert hosts(page) == ["cdn.example.org"]
    assert chart.get_attribute("aria-label").endswith("Refused: 3")
    page.get_by_label("Client").select_option("")
    page.get_by_label("Reason").select_option("method_not_allowed")
    assert hosts(page) == ["code.example.com"]
    page.get_by_label("Reason").select_option("")
    page.get_by_label("Search").fill("QUEUE 7000")
    page.get_by_label("Commands allow").select_option("")
    (command,) = set(page.locator("#refused .command code").all_text_contents())
    assert command.startswith("egressguard allow queue.example.com:7000 --protocol tcp --client default ")


def test_hostile_text_stays_text_on_a_narrow_dark_screen(visit, saved, tmp_path):
    records = [*hostile_records(), refusal(f"{'w' * 63}.{'w' * 63}.test"), refusal("2a00:11::1")]
    records += [
        refusal("a.test", time=time) for time in ("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00")
    ]
    page = visit(
        saved(write_log(tmp_path, records)), viewport={"width": 360, "height": 700}, color_scheme="dark"
    )
    page.locator("#uploads .more").click()
    text = page.locator("body").inner_text()
    assert all(hostile in text for hostile in HOSTILE[:3])
    assert text.isascii()
    assert page.evaluate("[window.pwned, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#refused td.c-seen").first.bounding_box()["width"] > 100
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 17, 22)"
    commands = set(page.locator(".command code").all_text_contents())
    targets = ["a.test:443", "__proto__:443", "'[2a00:11::1]:443'", f"{'w' * 63}.{'w' * 63}.test:443"]
    # The one without a client is of the records whose client has no valid name.
    assert {command.partition(" --for")[0] for command in commands} == {
        "egressguard allow a.test:443",
        *(f"egressguard allow {target} --client default" for target in targets),
    }
    assert all(command.endswith(" --for 1h --policy FILE") for command in commands)


def test_the_content_policy_stops_markup_and_scripts_that_get_in(browser, guard, saved):
    for url in (saved(SAMPLE), scene.review_url(guard)):
        page = browser.new_page()
        page.goto(url)
        assert "TrustedHTML" in page.evaluate(
            "try { document.body.innerHTML = '<b>' } catch (e) { e.message }"
        )
        refused = """url => new Promise(done => {
            document.addEventListener(
                'securitypolicyviolation', e => e.blockedURI == url && done(e.effectiveDirective));
            new Image().src = url;
        })"""
        assert page.evaluate(refused, "http://a.test/") == "img-src"
        page.close()


def test_one_run_can_be_chosen(visit, saved, tmp_path):
    records = [refusal("a.test", run="one"), refusal("a.test", run="two"), refusal("b.test", run="two")]
    page = visit(saved(write_log(tmp_path, records)))
    page.select_option("#run", "one")
    assert hosts(page) == ["a.test"]
    assert page.locator("#refused td.c-count").all_inner_texts() == ["1"]


def test_a_host_breaks_only_after_a_dot(visit, saved, tmp_path):
    log = write_log(tmp_path, [refusal("http-intake.telemetry-collector.eu-central.example.com")])
    page = visit(saved(log), viewport={"width": 1300, "height": 800})
    boxes = [label.bounding_box() for label in page.locator("#refused .label").all()]
    assert len({box["y"] for box in boxes}) > 1
    assert len({box["height"] for box in boxes}) == 1


def test_the_page_tells_sandboxes_apart_and_offers_none_anothers_host(start_guard, visit, saved, tmp_path):
    issuer = Issuer(tmp_path)
    guard = start_guard(f"clients: {{evals: {{signed_by: {issuer.file}, may_grant: ['*.tasks.test']}}}}")
    for sandbox, host in (("job-1", "cdn.test"), ("job-2", "cdn.test"), ("job-2", "one.tasks.test")):
        assert guard.connect(f"{host}:443", issuer.login(sandbox, "two.tasks.test")).status == 403
    page = visit(scene.review_url(guard))
    cdn, tasks = (page.locator("#refused tbody", has_text=host) for host in ("cdn.test", "one.tasks.test"))
    expect(cdn.locator(".sandbox")).to_have_text(["job-1", "job-2"])
    expect(cdn).to_contain_text("Every sandbox of this client would get it")
    expect(tasks).to_contain_text("The may_grant of evals keeps this")
    expect(tasks.locator(".command")).to_have_count(0)
    page.select_option("#sandbox", "job-1")
    assert hosts(page) == ["cdn.test"]
    expect(cdn.locator(".c-count")).to_have_text("1")
    # A saved page does not know the policy, so it can only warn.
    expect(visit(saved(guard.log_file)).get_by_text("Every sandbox of this client")).to_have_count(2)


def test_outside_a_container_the_commands_work_with_the_path_that_the_guard_was_given(
    start_guard, visit, saved, egressguard
):
    variables = {"EGRESSGUARD_POLICY_SHOWN_AS": "policy/policy.yaml"}
    guard = start_guard("clients: {default: {}, trial: {from: ['::2'], mode: report}}", env=variables)
    scene.refuse(guard, "a.test:443")
    for url in (scene.review_url(guard), saved(guard.log_file)):
        page = visit(url)
        command = page.locator(".command code").text_content()
        assert command.endswith(" --policy policy/policy.yaml")
        expect(page.locator("#policy .tag.would_deny")).to_have_text("enforce, but report for trial")
        expect(page.locator("#alerts")).to_contain_text("Report mode for trial:")
    learned = invoke("learn", "--diff", "--policy", guard.policy_file, "--log", guard.log_file, env=variables)
    assert "run: patch policy/policy.yaml learned.diff" in learned.stdout
    guard.after_load(lambda: egressguard(*shlex.split(command)[1:], cwd=guard.folder))
    assert guard.connect("a.test:443").status == 200

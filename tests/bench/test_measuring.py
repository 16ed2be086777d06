"""The benchmark and the soak must be able to say no."""

from itertools import batched, pairwise

import pytest

from bench import report
from bench.proxies import GUARD
from bench.results import WORST, Figures, Row, Series, Target, turns
from bench.soak_checks import Rest, bookkeeping, flatness
from bench.stage import CannotRun

TWICE = Target("ours", "at least", 2, "theirs")


@pytest.mark.parametrize(
    ("target", "ours", "theirs", "verdict"),
    [
        (TWICE, Series([1, 20, 21]), Series([10]), "met"),
        (TWICE, Series([1, 19, 99]), Series([10]), "missed"),
        (TWICE, Series([30], failed=1), Series([10]), "missed: failures"),
        (TWICE, Series([30]), Series([10], failed=1), "unclear: theirs had failures"),
        (TWICE, Series([30]), Series([0]), "not measured"),
        (TWICE, Series([30]), Series([0], failed=1), "unclear: theirs had failures"),
        # Twice in two rounds of three, though the medians are level.
        (TWICE, Series([2, 10, 20]), Series([1, 30, 10]), "met"),
        (Target(WORST, "under", 20), Series([1]), Series([20]), "missed"),
        (Target(WORST, "at least", 100), Series([99]), Series([100]), "missed"),
        (Target(WORST, "under", 20), Series([1], failed=1), Series([2]), "missed: failures"),
        (Target("ours", "under", 20), Series([20]), Series([1]), "missed"),
        (Target("ours", "at most", 2, every_round=True), Series([1, 1, 3]), Series([1]), "missed"),
    ],
)
def test_verdicts(target, ours, theirs, verdict):
    row = Row("key", "Title", "s", [target], columns={"ours": ours, "theirs": theirs})
    assert report.targets([row]).split("|")[-2].strip() == verdict


def test_the_readme_shows_the_guard_beside_the_peer_of_its_target():
    columns = {GUARD: Series([10]), "few": Series([5]), "many": Series([20])}
    row = Row("tunnels", "Title", "per s", [Target(GUARD, "at least", 1, "many")], True, columns)
    cells = [cell.strip() for cell in report.headline([row]).splitlines()[-1].split("|")]
    assert cells[1:-1] == ["Title", "10 per s", "many: 20 per s"]


def test_each_plays_once_a_round_and_follows_every_other():
    order = list(turns("abcd", 11))
    assert [sorted(each) for each in batched(order, 4)] == [list("abcd")] * 11
    assert {before for before, after in pairwise(order) if after == "a"} >= set("bcd")


def test_measuring_a_row_again_keeps_the_others(tmp_path):
    def rows(figure):
        return [Row("key", "Title", "µs", [TWICE], columns={"ours": Series([figure], 1, [0.5])})]

    Figures("setting", {"a": rows(1), "b": rows(2), "c": rows(3), "gone": rows(4)}).save(tmp_path / "file")
    merged = Figures("setting", {"b": rows(9)}).over(Figures.load(tmp_path / "file"), "abc")
    assert merged.rows == rows(1) + rows(9) + rows(3)


def test_only_the_marked_part_of_a_page_is_rewritten():
    page = "above\n<!-- bench:a -->\n\n{}\n\n<!-- /bench:a -->\nbelow"
    assert report.rewrite(page.format("old"), {"a": "new"}) == page.format("new")
    with pytest.raises(CannotRun, match="bench:b"):
        report.rewrite(page, {"b": "new"})


@pytest.mark.parametrize(("memory", "files"), [(0, 0), (1_000_000, 0), (0, 1)])
def test_a_leak_fails_the_soak(memory, files):
    rests = [Rest(70_000_000 + spell * memory, 60 + spell * files) for spell in range(10)]
    assert [check.passed for check in flatness(rests)] == [not memory, not files]


@pytest.mark.parametrize("logged", [0, 1, 2])
def test_counters_must_equal_the_log(logged):
    labels = {"decision": "deny", "reason": "host_not_allowed", "client": "default", "address_class": "none"}
    series = ",".join(f'{name}="{value}"' for name, value in labels.items())
    records = [{"event": "decision", "id": "1", "rule": None, **labels}] * logged
    counters, refusals, *_ = bookkeeping(records, f"egressguard_decisions_total{{{series}}} 1\n", ["1"])
    assert (counters.passed, refusals.passed) == (logged == 1, logged > 0)

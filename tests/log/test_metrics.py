import asyncio
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from egressguard.log.metrics import Metrics, Snapshot


def new_metrics(in_flight=()):
    return Metrics(lambda: Snapshot(0, Counter(dict(in_flight)), "sha", "enforce", True, True))


def count(metrics, client, rule):
    record = {"decision": "allow", "reason": None, "client": client, "address_class": "public", "rule": rule}
    metrics.count_decision(record)
    metrics.count_bytes(client, 1, 2)


def samples(metrics):
    text = asyncio.run(metrics.render()).decode()
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert len({(each.name, *sorted(each.labels.items())) for each in found}) == len(found)
    return found


def values(found, label):
    return {sample.labels[label] for sample in found if label in sample.labels}


def test_the_series_of_removed_clients_and_entries_go_and_stay_gone():
    metrics = new_metrics({("up", "old"): 5})
    metrics.declare(["old", "kept", "none"], {"old.test", "kept.test"})
    count(metrics, "old", "old.test")
    count(metrics, "kept", "kept.test")
    metrics.declare(["kept", "none"], {"kept.test"})
    count(metrics, "old", "old.test")
    found = samples(metrics)
    assert (values(found, "client"), values(found, "rule")) == ({"kept", "none"}, {"kept.test"})
    counted = {each.labels["client"]: each.value for each in found if "reason" in each.labels and each.value}
    assert counted == {"kept": 1, "none": 1}


def test_many_clients_have_five_series_each_and_a_scrape_lets_other_work_run():
    async def turns_during_a_scrape():
        scrape, turns = asyncio.create_task(metrics.render()), 0
        while not scrape.done():
            count(metrics, "c0", f"r{turns}.test")
            turns += 1
            await asyncio.sleep(0)
        await scrape
        return turns

    metrics = new_metrics()
    metrics.declare(f"c{number}" for number in range(2000))
    found = [sample for sample in samples(metrics) if "client" in sample.labels]
    assert len(found) == 5 * 2000
    assert len(values([each for each in found if "metadata" in each.labels.values()], "client")) == 2000
    assert asyncio.run(turns_during_a_scrape()) >= 20


def test_a_label_stays_text():
    odd = 'a"\\\n{0}é'
    metrics = new_metrics()
    metrics.declare([odd])
    count(metrics, odd, odd)
    found = samples(metrics)
    assert values(found, "client") == values(found, "rule") == {odd}

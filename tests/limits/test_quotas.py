"""A client cannot get more than its share by spreading its work over many sandboxes."""

from egressguard.core.net.quota import Quota
from egressguard.core.resolver.shares import MOST_FOR_AN_ENTRY, MOST_IN_ALL, Shares


def take_all(quota, account):
    share = quota.share(account)
    while share.take(1):
        pass
    return share.held


def test_many_sandboxes_get_one_clients_share_and_each_leaves_room_for_the_next():
    quota = Quota(400)
    held = [take_all(quota, f"evals/job{number}") for number in range(50)]
    assert held == [225, 56, 14, 3, 1, 1] + [0] * 44
    assert take_all(quota, "other") == 75


def test_what_is_given_back_is_free_for_the_sandbox_and_its_client():
    quota = Quota(400)
    quota.share("evals/job").add(-take_all(quota, "evals/job"))
    assert (quota.free, quota.held) == (400, {})


def test_look_ups_of_many_sandboxes_give_way_to_another_client_and_never_push_it_out():
    shares, abandoned = Shares(), []

    def flood(label):
        for number in range(MOST_IN_ALL):
            shares.claim(f"{label}{number}.test", "*.test", f"evals/{label}{number}", abandoned.append)

    flood("early")
    names = [f"calm{number}.test" for number in range(MOST_FOR_AN_ENTRY)]
    assert all(shares.claim(name, "*.test", "calm", abandoned.append) for name in names)
    flood("late")
    assert abandoned == [f"early{number}.test" for number in range(MOST_FOR_AN_ENTRY)]

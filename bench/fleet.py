"""What a signed token and the log's chain together cost new tunnels: python -m bench.fleet"""

from collections.abc import Iterator

from bench.proxies import policy, route_of, running_guard
from bench.rates import CLIENTS
from bench.results import Row, Target
from bench.stage import ECHO, Stage, open_stage
from tests.lab.fleet import Issuer

ANONYMOUS, SIGNED, LIMITED = "neither", "a token and the chain", "a token, limits and --store"
_SECONDS = 1.5
# The product has no switch for the chain, so the guard that is compared loses it from outside.
_UNCHAINED = """
from egressguard.audit.chain import Chain
Chain.link = lambda self, encoded, sign=None: encoded[:-1]
Chain.advance = lambda self, line: setattr(self, "seq", 1)
"""


def token_cost(stage: Stage, rounds: int) -> Iterator[Row]:
    row = Row(
        "token",
        "New tunnels with a token and the chain",
        "per s",
        [Target(SIGNED, "at least", 0.85, ANONYMOUS)],
    )
    folder = stage.new_folder()
    issuer = Issuer(folder)
    (folder / "sitecustomize.py").write_text(_UNCHAINED)
    clients = f"""clients:
      evals: {{signed_by: {issuer.file}}}
      limited: {{signed_by: {issuer.file}, rate_limit: 10000000/minute, upload_limit: 10GB/minute}}
    """
    with (
        running_guard(stage, policy(), env={"PYTHONPATH": folder}) as plain,
        running_guard(stage, policy() + clients, store=folder / "budgets.db") as signed,
    ):
        turns = [
            (ANONYMOUS, plain, ""),
            (SIGNED, signed, issuer.login("job")["Proxy-Authorization"]),
            (LIMITED, signed, issuer.login("job", client="limited")["Proxy-Authorization"]),
        ]
        # The first round warms up.
        for number in range(rounds + 1):
            for name, guard, login in turns[number % 3 :] + turns[: number % 3]:
                seconds = _SECONDS if number else 0.2
                outcome = stage.run(
                    "tunnels", route_of(guard), ECHO, clients=CLIENTS, seconds=seconds, login=login
                )
                if number:
                    row.series(name).add(outcome.done / outcome.seconds, outcome.failed)
    yield row


def main() -> None:
    with open_stage() as stage:
        (row,) = token_cost(stage, 5)
    for name, series in row.columns.items():
        ratio = series.median / row.columns[ANONYMOUS].median
        print(f"{name}: {series.median:,.0f} {row.unit} ({ratio:.2f}), {series.failed} failed")


if __name__ == "__main__":
    main()

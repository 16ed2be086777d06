"""A whole guard in one process: under mitmproxy, `run` and `serve --workers 0`."""

from collections.abc import Callable, Iterable

from egressguard.config.places import store_of_runs
from egressguard.config.settings import Settings
from egressguard.core.policy.hosts import Endpoint
from egressguard.limits.connections import ConnectionLimits
from egressguard.limits.store.threaded import ThreadedStore
from egressguard.log.metrics import Snapshot
from egressguard.serve.control import Control, Inherited
from egressguard.serve.traffic import Traffic


class Guard(Control):
    """Must be made inside the running loop. Raises PolicyError or StartError."""

    def __init__(self, settings: Settings, inherited: Inherited | None = None) -> None:
        # Every run is given the default store, but most have no budget, so it is opened on demand.
        on_demand = bool(settings.run) and settings.store == store_of_runs(settings.state)
        store = ThreadedStore(settings.store, on_demand=on_demand) if settings.store else None
        super().__init__(settings, inherited or Inherited())
        self.traffic = Traffic(
            settings,
            self.policy,
            policy_folder=self.policy_file.path.parent,
            decryption=self.decryption,
            keyring=self.keyring,
            recorded_keys=self.keyring.fingerprints(self.policy),
            recorder=self.recorder,
            store=store,
            connections=ConnectionLimits(settings.limits),
            questions=self.asking.questions if self.asking else None,
        )
        self.gate, self.context = self.traffic.gate, self.traffic.context

    def start(self, listeners: Iterable[Endpoint]) -> None:
        self.traffic.start([*listeners, *filter(None, [self.admin_endpoint])])
        self._record_start()
        self._start_control()

    def stop(self) -> None:
        self._stop_control()
        self.traffic.stop()
        self.log.close()

    async def _apply(self, adopted: Callable[[], None]) -> None:
        await self.traffic.adopt(self.policy, adopted)

    async def catch_up(self) -> None:
        """This process counts everything itself, so only repeats that are not yet logged need writing."""
        self.recorder.allowances.flush()

    def _snapshot(self) -> Snapshot:
        policy, valid, taken = self.policy, self.policy_file.error is None, self.traffic.connections.taken
        return Snapshot(taken, self.traffic.in_flight(), policy.sha256, policy.mode, valid, self.log_writable)

"""How a run's own guard knows the probes of `run --verify`: they come before the command has started."""

import os
import select

from egressguard.core.features import Features
from egressguard.core.policy.identity import Identity, Source
from egressguard.core.policy.model import Policy


class WhileVerifying:
    """Stands in for the gate's `Identities` until `run` writes to the pipe `ended`, and never again.

    No sandbox holds that pipe, so none can have its own requests taken for probes.
    """

    def __init__(self, features: Features, ended: int) -> None:
        self._features, self._identities = features, features.identities
        self._ended = ended

    def of(self, policy: Policy, source: Source, token: bytes | None) -> Identity:
        identity = self._identities.of(policy, source, token)
        if select.select([self._ended], [], [], 0)[0]:
            self._features.identities = self._identities
            os.close(self._ended)
            return identity
        return Identity(identity.client, identity.account, probes=True)

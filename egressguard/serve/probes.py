"""How a run's own guard knows the probes of `run --verify`: they come before the command has started."""

import os
import select

from egressguard.core.features import Features
from egressguard.core.policy.identity import Identity, Source
from egressguard.core.policy.model import Policy
from egressguard.log.recorder import Recorder


class WhileVerifying:
    """Stands in for the gate's `Identities` until `run` writes to the pipe `ended`, and never again.

    No sandbox holds that pipe, so none can have its own requests taken for probes.
    """

    def __init__(self, features: Features, recorder: Recorder, ended: int) -> None:
        self._features, self._identities = features, features.identities
        self._recorder = recorder
        self._ended = ended

    def of(self, policy: Policy, source: Source, token: bytes | None) -> Identity:
        identity = self._identities.of(policy, source, token)
        if select.select([self._ended], [], [], 0)[0]:
            self._features.identities = self._identities
            # After a failure the command never starts, so nothing more comes.
            self._recorder.all_verified = True
            os.close(self._ended)
            return identity
        return Identity(identity.client, identity.account, probes=True)

"""The h2 library's connection, with bounds on what a peer can make it store."""

from typing import Any

from h2 import events
from h2.connection import H2Connection
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame, SettingsFrame

_KNOWN_SETTINGS = range(1, 7)
_HEADER_TABLE_SIZE = 4096


class BoundedH2Connection(H2Connection):
    # h2 remembers 65,536 closed streams by default, which is megabytes for each connection.
    MAX_CLOSED_STREAMS = 1024

    def _receive_settings_frame(self, frame: SettingsFrame) -> tuple[list[Any], list[events.Event]]:
        """h2 would store every unknown setting, and let the peer choose how large our header table grows."""
        frame.settings = {code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS}
        if frame.settings.get(SettingCodes.HEADER_TABLE_SIZE, 0) > _HEADER_TABLE_SIZE:
            frame.settings[SettingCodes.HEADER_TABLE_SIZE] = _HEADER_TABLE_SIZE
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Any], list[events.Event]]:
        """h2 takes GOAWAY for the end at once. It is not: streams that are under way may finish."""
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]

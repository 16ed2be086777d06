"""The h2 library's connection, with bounds on what a peer can make it store.

h2 ends the whole connection at most errors of a peer. Here an error on a stream resets only that stream.
"""

from collections.abc import Iterable
from typing import Any, cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import AllowedStreamIDs, H2Connection, _decode_headers
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError, StreamClosedError, StreamIDTooLowError, TooManyStreamsError
from h2.stream import H2Stream, StreamClosedBy, StreamState
from hpack import Encoder
from hyperframe.frame import Frame, GoAwayFrame, HeadersFrame, RstStreamFrame, SettingsFrame

from egressguard.decrypt.http2.encoder import LiteralEncoder

type Outcome = tuple[list[Frame], list[events.Event]]

_KNOWN_SETTINGS = range(1, 7)


class _Stream(H2Stream):
    def receive_headers(self, headers: Any, end_stream: bool, header_encoding: Any) -> Outcome:
        try:
            return super().receive_headers(headers, end_stream, header_encoding)
        except StreamClosedError:
            raise
        except ProtocolError as error:
            return self.abort(error.error_code)

    def receive_data(self, data: bytes, end_stream: bool, flow_control_len: int) -> Outcome:
        try:
            return super().receive_data(data, end_stream, flow_control_len)
        except StreamClosedError:
            raise
        except ProtocolError as error:
            return self.abort(error.error_code)

    def abort(self, code: ErrorCodes) -> Outcome:
        """h2's own reset cannot be used, as h2 may already count the stream as closed."""
        self.state_machine.state = StreamState.CLOSED
        self.state_machine.stream_closed_by = StreamClosedBy.SEND_RST_STREAM
        event = events.StreamReset(stream_id=self.stream_id, error_code=code, remote_reset=False)
        return [RstStreamFrame(self.stream_id, code)], [event]

    def _initialize_content_length(self, headers: Iterable[Any]) -> None:
        """The guard checks a body's length itself, so that it can answer with the reason."""

    def _build_hdr_validation_flags(self, events: Any) -> Any:
        """h2 would work these out for each head, though its checks of heads are off."""


class BoundedH2Connection(H2Connection):
    # h2 remembers 65,536 closed streams by default, which is megabytes for each connection.
    MAX_CLOSED_STREAMS = 1024

    def __init__(self, *, client_side: bool) -> None:
        # Heads are checked by decrypt/http2/heads.py.
        configuration = H2Configuration(
            client_side=client_side,
            validate_inbound_headers=False,
            validate_outbound_headers=False,
            normalize_inbound_headers=False,
            normalize_outbound_headers=False,
        )
        super().__init__(configuration)
        self.encoder = cast(Encoder, LiteralEncoder())

    def _begin_new_stream(self, stream_id: int, allowed_ids: AllowedStreamIDs) -> H2Stream:
        stream = super()._begin_new_stream(stream_id, allowed_ids)
        stream.__class__ = _Stream
        return stream

    def _receive_frame(self, frame: Frame) -> list[events.Event]:
        """h2 would end the connection at some late frames, and turns each frame into hex for its log."""
        outcome: Outcome
        try:
            outcome = self._frame_dispatch_table[type(frame)](frame)
        except StreamClosedError as error:
            outcome = [RstStreamFrame(error.stream_id, error.error_code)], error._events
        except StreamIDTooLowError as error:
            outcome = [RstStreamFrame(error.stream_id, ErrorCodes.STREAM_CLOSED)], []
        frames, received = outcome
        self._prepare_for_sending(frames)
        return received

    def _receive_headers_frame(self, frame: HeadersFrame) -> Outcome:
        # Priorities are not used, so a wrong one need not be an error.
        frame.flags.discard("PRIORITY")
        try:
            return super()._receive_headers_frame(frame)
        except TooManyStreamsError:
            # A client may open streams before it has read our limit. Its header table must stay in step.
            _decode_headers(self.decoder, frame.data)
            stream = self._get_or_create_stream(frame.stream_id, AllowedStreamIDs.ODD)
            return cast(_Stream, stream).abort(ErrorCodes.REFUSED_STREAM)

    def _receive_settings_frame(self, frame: SettingsFrame) -> Outcome:
        """h2 would store every unknown setting."""
        frame.settings = {code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS}
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> Outcome:
        """h2 takes GOAWAY for the end at once. It is not: streams that are under way may finish."""
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]

"""The messages between the supervisor and its workers."""

import os

import pytest

from egressguard.serve import messages
from egressguard.serve.encoding import decode, encode
from egressguard.serve.link import Line, Tell


def test_a_path_that_is_not_utf8_and_a_policy_of_any_bytes_arrive_unchanged():
    sandbox = messages.SandboxKey(None, os.fsdecode(b"unix:/tmp/\xff.sock"), None, None)
    tally = messages.Tally({}, [messages.SandboxRefusals(sandbox, [{"peer": sandbox.listener}])], [])
    for request in (messages.Report(tally, True, 0), messages.AdoptPolicy(bytes(range(256)), {"a": b"\n"})):
        line = encode(Line(Tell(request)))
        assert line.count(b"\n") == 1
        assert decode(line, Line).frame == Tell(request)


def test_a_field_of_the_wrong_type_is_refused():
    line = encode(Line(Tell(messages.Drain(5))))
    with pytest.raises(ValueError, match="seconds"):
        decode(line.replace(b"5", b'"5"'), Line)

"""A log whose reader stalls. A write that waited would hang these tests."""

import json
import os
import socket
import sys
import tty
from contextlib import suppress
from types import SimpleNamespace

import pytest

from egressguard.log.writer import DecisionLog
from egressguard.serve.terminal import Terminal


def pipe(_folder):
    return os.pipe()


def unix_socket(_folder):
    return [each.detach() for each in socket.socketpair()]


def terminal(_folder):
    reader, writer = os.openpty()
    tty.setraw(writer)
    return reader, writer


def fifo(folder):
    os.mkfifo(folder / "fifo")
    return os.open(folder / "fifo", os.O_RDONLY | os.O_NONBLOCK), os.open(folder / "fifo", os.O_WRONLY)


def drain(reader):
    os.set_blocking(reader, False)
    data = b""
    with suppress(BlockingIOError):
        while chunk := os.read(reader, 65536):
            data += chunk
    return data


def log_to_standard_output(monkeypatch, writer):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", SimpleNamespace(fileno=lambda: writer))
        return DecisionLog(None, 10**9, None)


@pytest.mark.parametrize("size", [300, 9000])
@pytest.mark.parametrize("kind", [pipe, unix_socket, terminal, fifo])
def test_a_stalled_reader_refuses_writes_and_then_gets_whole_lines(kind, size, tmp_path, monkeypatch):
    reader, writer = kind(tmp_path)
    by_path = kind is fifo
    log = (
        DecisionLog(tmp_path / "fifo", 10**9, None)
        if by_path
        else log_to_standard_output(monkeypatch, writer)
    )
    accepted = [n for n in range(3_000_000 // size) if log.write({"n": n, "text": "x" * size})]
    log.probe()
    assert accepted and not log.writable
    assert os.get_blocking(writer), "the mode that we share with the shell was changed"

    data = b""
    while not log.writable:
        data += drain(reader)
        log.probe()
    assert log.write({"n": "last"})
    while not (b'"last"' in data and data.endswith(b"\n")):
        data += drain(reader)
    records = [json.loads(line) for line in data.splitlines()]
    assert set(accepted) <= {record.get("n") for record in records}
    assert [record["seq"] for record in records] == list(range(len(records)))
    assert records[-2]["lost"] == 3_000_000 // size - len(accepted)
    log.close()
    os.close(reader)
    os.close(writer)


def test_a_fifo_needs_no_reader_at_the_start_and_outlives_one(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    log = DecisionLog(tmp_path / "fifo", 10**9, None)
    for number in range(2):
        assert not log.write({"n": "unread"})
        reader = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
        assert log.write({"n": number})
        assert json.loads(drain(reader).splitlines()[-1])["n"] == number
        os.close(reader)


def test_a_pipe_that_cannot_be_reopened_gets_its_mode_back(monkeypatch):
    def refuse(*_):
        raise PermissionError

    reader, writer = os.pipe()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        log = log_to_standard_output(monkeypatch, writer)
    while log.write({"text": "x" * 1000}):
        pass
    log.close()
    assert os.get_blocking(writer)
    os.close(reader)
    os.close(writer)


def test_messages_for_a_stalled_standard_error_are_dropped_and_counted(monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(fileno=lambda: writer))
    monkeypatch.setattr("logging.captureWarnings", lambda _: None)
    messages = Terminal()
    for _ in range(1000):
        messages.say("x" * 5000)
    whole = 0
    with open(reader) as lines:
        while (line := lines.readline()) == "x" * 5000 + "\n":
            whole += 1
        assert line.startswith(f"warning: {1000 - whole:,} messages were dropped")
    messages.finish()
    os.close(writer)

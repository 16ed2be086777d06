"""Every method that the MCP SDK lets a client send is known to the reader."""

import pkgutil
from importlib import import_module

import mcp.extensions
import pytest
from mcp._method import Method
from mcp_types.methods import SPEC_CLIENT_METHODS, SPEC_CLIENT_NOTIFICATION_METHODS

from egressguard.decrypt.operations.mcp import McpReader
from tests.decrypt.test_operations import UNREADABLE, call, outcome, start


def extension_methods():
    for module in pkgutil.walk_packages(mcp.extensions.__path__, "mcp.extensions."):
        yield from (each.name for each in vars(import_module(module.name)).values() if type(each) is Method)


METHODS = {*SPEC_CLIENT_METHODS, *SPEC_CLIENT_NOTIFICATION_METHODS, *extension_methods()}


def test_the_walk_reaches_the_extensions():
    assert {"skills/list", "skills/get", "resources/directory/read", "tools/list"} <= METHODS


@pytest.mark.parametrize("method", sorted(METHODS - {"tools/call"}))
def test_a_method_of_the_sdk_passes(method):
    """If this fails after an upgrade, check that the new method cannot call a tool, and then list it."""
    assert outcome(start(McpReader, "/mcp"), call(method=method)) == []


@pytest.mark.parametrize("method", ["skills/run", "skills/get/x", "resources/directory/write"])
def test_a_similar_method_is_still_unknown(method):
    assert outcome(start(McpReader, "/mcp"), call(method=method)) == UNREADABLE

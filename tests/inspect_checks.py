"""Inspect AI's own checks for sandbox providers, run against ours."""

import asyncio

from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

# Each of these adds an account, as root.
NEED_OTHER_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


async def failed_checks(config):
    """The error of each check that fails, by its name. The provider is found as Inspect finds it."""
    provider = registry_find_sandboxenv("egressguard")
    environments = await provider.sample_init("self_check", config, {})
    failures = {}

    async def run(*names):
        for name in names:
            try:
                await getattr(self_check, name)(environments["default"])
            except Exception as error:
                failures[name] = error

    assert len(self_check.__all__) >= 48
    # These mostly sleep, and use no file.
    waiting = [name for name in self_check.__all__ if "timeout" in name]
    try:
        await asyncio.gather(run(*sorted({*self_check.__all__} - {*waiting})), *map(run, waiting))
    finally:
        await provider.sample_cleanup("self_check", config, environments, False)
    return failures

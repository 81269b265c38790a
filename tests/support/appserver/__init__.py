"""The real Codex App Server under test, with a scripted model on loopback."""

import pytest

from tests.support.appserver.binaries import FROM_NPM, NEWEST, OLDEST, RECORDED, VERSIONS, WITH_THE_SDK, codex_binary
from tests.support.appserver.client import AppServer, RpcError, tool_output
from tests.support.appserver.model import (
    DEFAULT_MODEL,
    OLD_MODEL,
    ScriptedModel,
    call,
    reasoning,
    run_code,
    say,
    stream,
)

__all__ = [
    "DEFAULT_MODEL",
    "NEWEST",
    "OLDEST",
    "OLD_MODEL",
    "RECORDED",
    "VERSIONS",
    "WITH_THE_SDK",
    "AppServer",
    "RpcError",
    "ScriptedModel",
    "call",
    "codex_binary",
    "each_server",
    "on_servers",
    "reasoning",
    "run_code",
    "say",
    "stream",
    "tool_output",
]


def on_servers(*versions):
    """Run a test with `version` and `model_name`: on these with the old model, and on the newest with both."""
    setups = [(version, OLD_MODEL) for version in (*(() if FROM_NPM else versions), NEWEST)] + [(NEWEST, DEFAULT_MODEL)]
    cases = [
        pytest.param(*setup, id=f"{setup[0]}-{setup[1] or 'default'}", marks=pytest.mark.codex) for setup in setups
    ]
    return pytest.mark.parametrize(("version", "model_name"), cases)


each_server = on_servers(OLDEST)

"""The real Codex App Server under test, with a scripted model on loopback."""

from tests.support.appserver.binaries import NEWEST, OLDEST, VERSIONS, codex_binary
from tests.support.appserver.client import AppServer, RpcError, tool_output
from tests.support.appserver.model import ScriptedModel, call, reasoning, say

__all__ = [
    "NEWEST",
    "OLDEST",
    "VERSIONS",
    "AppServer",
    "RpcError",
    "ScriptedModel",
    "call",
    "codex_binary",
    "reasoning",
    "say",
    "tool_output",
]

"""Writes a turn's spans by OpenTelemetry's GenAI conventions."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import groupby
from typing import Any
from uuid import UUID

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from itemfold.analytics.traces.outbox import DueTurn
from itemfold.analytics.traces.turns import Part, Span
from itemfold.pricing.prices import Prices, moment_of
from itemfold.wire.jsontext import encode

_SCOPE = InstrumentationScope("itemfold")
_AGENT = "codex"
_TOKENS = {
    "gen_ai.usage.input_tokens": "input_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "gen_ai.usage.reasoning.output_tokens": "reasoning_output_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cached_input_tokens",
    "gen_ai.usage.cache_write.input_tokens": "cache_write_input_tokens",
    "gen_ai.usage.cache_creation.input_tokens": "cache_write_input_tokens",  # Its earlier name, which receivers read.
}


class SpanWriter:
    def __init__(self, prices: Prices, *, with_text: bool) -> None:
        self._prices, self._with_text = prices, with_text
        self._resource = Resource.create()  # It reads OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES.
        if str(self._resource.attributes.get("service.name")).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": _AGENT}))

    def spans(self, due: DueTurn) -> Iterator[ReadableSpan]:
        """Yield the spans that have not been sent. A turn that only repeats another, or has no times, has none."""
        turn, epoch, ancestors = due
        new = {name: span for name, span in turn.spans.items() if turn.repeats.isdisjoint((name, span.response_id))}
        if turn.last_ms is None or (turn.repeats and all(span.operation != "chat" for span in new.values())):
            return
        trace_id = _trace_id((ancestors or [turn.id])[-1])
        shared = {
            "gen_ai.conversation.id": epoch.session,
            "itemfold.turn.id": turn.id,
            "itemfold.timeline": turn.timeline,
        }
        shared |= {f"itemfold.label.{key}": value for key, value in epoch.labels.items()}
        agent = epoch.agents[turn.timeline][1] or "sub-agent" if turn.timeline in epoch.agents else _AGENT
        for public_id, span in (new if turn.id in turn.sent else {turn.id: turn.own} | new).items():
            parent = next(iter(ancestors), None) if span is turn.own else turn.id
            ended = span.ended if span.status and span.ended is not None else turn.last_ms
            attributes = shared | self._attributes(public_id, span, agent)
            yield ReadableSpan(
                f"{span.operation} {agent if span is turn.own else span.name or ''}".strip(),
                _context(trace_id, public_id),
                _context(trace_id, parent) if parent else None,
                self._resource,
                {key: value for key, value in attributes.items() if value is not None},
                kind=SpanKind.CLIENT if span.operation == "chat" else SpanKind.INTERNAL,
                status=Status(StatusCode.ERROR if span.status == "failed" else StatusCode.UNSET),
                start_time=min(ended, ended if span.started is None else span.started) * 10**6,
                end_time=ended * 10**6,
                instrumentation_scope=_SCOPE,
            )

    def _attributes(self, public_id: str, span: Span, agent: str) -> dict[str, Any]:
        found: dict[str, Any] = {
            "gen_ai.operation.name": span.operation,
            "gen_ai.agent.name": agent,
            "itemfold.status": span.status or "unfinished",
            "error.type": span.error or "_OTHER" if span.status == "failed" else None,
        }
        inputs, outputs = (span.inputs, span.outputs) if self._with_text else ([], [])
        if span.operation == "execute_tool":
            return found | {
                "gen_ai.tool.name": span.name,
                "gen_ai.tool.call.id": public_id,
                "gen_ai.tool.call.arguments": inputs[0][1].get("arguments") if inputs else None,
                "gen_ai.tool.call.result": outputs[0][1].get("response") if outputs else None,
                "process.exit.code": span.exit_code,
            }
        # Codex speaks OpenAI's API to every provider, and the conventions name the API where the provider is unknown.
        found |= {"gen_ai.provider.name": "openai", "gen_ai.request.model": span.name}
        reason = "tool_call" if any(part["type"] == "tool_call" for _, part in outputs) else "stop"
        found["gen_ai.input.messages"] = _messages(inputs)
        found["gen_ai.output.messages"] = _messages(
            outputs, finish_reason=reason if span.status == "completed" else "error"
        )
        if span.operation == "chat":
            found |= {"gen_ai.response.id": public_id, "gen_ai.response.model": span.name}
            found["openai.request.service_tier"] = span.tier
        if usage := span.usage:
            found |= {key: count for key, name in _TOKENS.items() if abs(count := getattr(usage, name)) < 2**63}
            if (dollars := self._prices.cost(span.name, span.tier, usage, moment_of(span.priced_at))) is not None:
                found["gen_ai.usage.cost"] = float(dollars)
                found["itemfold.price_list"] = self._prices.source_of(span.name, span.tier)
        return found


def _messages(parts: list[Part], **more: str) -> str | None:
    by_role = groupby(parts, lambda pair: pair[0])
    messages = [{"role": role, "parts": [part for _, part in own], **more} for role, own in by_role]
    return encode(messages).decode() if messages else None


def _trace_id(turn_id: str) -> int:
    try:
        return UUID(turn_id).int
    except ValueError:
        return int.from_bytes(sha256(turn_id.encode()).digest()[:16])


def _context(trace_id: int, public_id: str) -> SpanContext:
    span_id = int.from_bytes(sha256(public_id.encode()).digest()[:8])
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))

"""The tables' columns. The first of each is its key."""

from typing import Literal

Kind = Literal["text", "number", "flag", "time", "labels", "dollars"]


def _columns(**kinds: str) -> dict[str, Kind]:
    return {name: kind for kind, names in kinds.items() for name in names.split()}  # type: ignore[misc]


TOKENS = (
    "input_tokens",
    "cached_input_tokens",
    "cache_write_input_tokens",
    "output_tokens",
    "reasoning_output_tokens",
    "total_tokens",
)
DOLLAR_DIGITS, DOLLAR_PLACES = 38, 12
FIRST_EXPORTED = "first_exported"
"""When the row's epoch was first exported. Its statistics let a lookup skip older files. No other column has any,
because they would leave conversation text in Delta's log."""

_OWN = {
    "sessions": _columns(text="epoch session closed", time="started last_activity", number="echoes saved_bytes"),
    "responses": _columns(
        text="key session epoch timeline turn_id response_id status model service_tier",
        time="time",
        number=" ".join(TOKENS),
    ),
    "turns": _columns(
        text="turn_id session epoch timeline thread_id status model error_code error_message",
        time="started ended",
        number="duration_ms total_tokens",
        flag="retracted",
    ),
    "tool_calls": _columns(
        text="call_id session epoch turn_id tool outcome",
        time="started ended",
        number="duration_ms reported_ms exit_code",
        flag="retracted",
    ),
    "items": _columns(
        text="place session epoch timeline item_id call_id turn_id response_id type role origin text",
        time="time",
        number="position revision bytes",
    ),
}
_ADDED = {
    "sessions": _columns(text="folder first_prompt name"),
    "responses": _columns(dollars="dollars", text="price_list"),
}
"""The columns that tables of 0.2 lack. They come last, so that the others keep their places."""
_SHARED = _columns(labels="labels", time=FIRST_EXPORTED)
COLUMNS = {table: own | _SHARED | _ADDED.get(table, {}) for table, own in _OWN.items()}
"""Each table's columns. The tables are committed in this order."""

import json
from collections.abc import Callable
from typing import Any

import click

from itemfold.cli.fold_options import fold_options, idle_retention_option
from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import utf8
from itemfold.cli.progress import showing
from itemfold.core.model.outcome import Decision
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.operator.explaining import ExplainedRecord, explain_session
from itemfold.wire.codex import methods
from itemfold.wire.events import IdentityAssigned
from itemfold.wire.jsontext import encode
from itemfold.wire.printing import printable
from itemfold.wire.records import NO_PREVIOUS

_CONSEQUENCE = "Verdicts may then differ from the operator's, and public ids do."


@click.command()
@click.option("--session", required=True, metavar="ID", type=utf8, help="The session to explain.")
@click.option("--item", metavar="ID", type=utf8, help="Show only this item or call. Give its public id or Codex's.")
@click.option("--turn", metavar="ID", type=utf8, help="Show only this turn. Give its public id or Codex's.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a record.")
@idle_retention_option
@fold_options
@kafka_options
def explain(
    connection: Connection,
    session: str,
    item: str | None,
    turn: str | None,
    as_json: bool,
    idle_retention_ms: int,
    settings: Settings,
    cache_rows: int,
) -> None:
    """Show what became of each record of a session, and why.

    The command folds the session again from the raw topic, and prints each record's offset, verdict and rule, and what
    became of each item in it. It writes nothing.

    Give it the operator's --namespace, --no-deltas, --max-record-bytes and --idle-retention-days, and it shows the
    operator's ids. It warns if it cannot, because the session's beginning has left the topic.
    """
    focus = Focus(item, turn)

    async def show(remove_bar: Callable[[], None]) -> None:
        count, shown, has_begun = 0, 0, False
        async for step in explain_session(connection, session, settings, idle_retention_ms):
            remove_bar()
            count += 1
            if not has_begun and (has_begun := methods.is_link(step.outcome.method)):
                _warn_of_a_lost_beginning(step)
            if (decisions := focus.decisions(step)) is not None:
                shown += 1
                click.echo(json.dumps(_fields(step, decisions)) if as_json else _lines(step, decisions))
        if not count:
            raise ItemfoldError(printable(f"the raw topic has no record of '{session}'. Check the id and --prefix"))
        if not shown:
            raise ItemfoldError(f"none of the session's {count:,} records has that id. Give the operator's --namespace")

    with showing("Searching the raw topic") as remove_bar:
        run_async(show(remove_bar))


class Focus:
    """Keeps to the records that name the wanted ids, or whose items or events do."""

    def __init__(self, item: str | None, turn: str | None) -> None:
        self._item, self._turn = item, turn
        self._turn_names = {turn} if turn else set()

    def decisions(self, step: ExplainedRecord) -> list[Decision] | None:
        """Return the decisions to show, or None if the record is left out."""
        for _, event in step.outcome.events:
            if isinstance(event, IdentityAssigned) and event.kind == "turn":
                names = {event.public_id, event.provider_id or event.public_id}
                self._turn_names |= names if self._turn in names else set()
        own = [each for each in step.decisions if self._is_wanted(each)]
        if own or not (self._item or self._turn):
            return own
        texts = [step.record.value or b"", *(encode(event) for _, event in step.outcome.events)]
        wanted = filter(None, [{self._item} if self._item else None, self._turn_names])
        is_named = all(any(encode(name) in text for name in names for text in texts) for names in wanted)
        return step.decisions if is_named else None

    def _is_wanted(self, decision: Decision) -> bool:
        ids = (*decision.provider_ids, *_public_ids(decision))
        return (not self._item or self._item in ids) and (not self._turn or decision.turn_id in self._turn_names)


def _warn_of_a_lost_beginning(first: ExplainedRecord) -> None:
    if first.record.previous not in (None, NO_PREVIOUS):
        click.echo(f"The session's beginning has left the topic. {_CONSEQUENCE}", err=True)
    elif first.record.previous is None and first.partition_start > 0:
        where = f"The partition now starts at offset {first.partition_start}"
        click.echo(f"{where}, so the session's beginning may have left the topic. {_CONSEQUENCE}", err=True)


def _public_ids(decision: Decision) -> tuple[str | None, str | None]:
    return (decision.entry.public_id, decision.entry.public_call_id) if decision.entry else (None, None)


def _fields(step: ExplainedRecord, decisions: list[Decision]) -> dict[str, Any]:
    record, outcome = step.record, step.outcome
    items = [
        {"kept": each.is_kept, "type": each.type, "rule": each.rule, "turn_id": each.turn_id}
        | dict(zip(("item_id", "call_id"), _public_ids(each), strict=True))
        for each in decisions
    ]
    place = {"partition": record.partition, "offset": record.offset, "method": outcome.method}
    return place | {"verdict": outcome.verdict, "rule": outcome.rule, "items": items}


def _lines(step: ExplainedRecord, decisions: list[Decision]) -> str:
    record, outcome = step.record, step.outcome
    lines = [f"{record.partition}@{record.offset:<8} {outcome.verdict:<8}  {outcome.method or '-'}: {outcome.rule}"]
    for each in decisions:
        item_id, call_id = _public_ids(each)
        ids = " ".join(filter(None, (item_id, call_id and f"of call {call_id}")))
        lines.append(f"{'':<11}{'kept' if each.is_kept else 'dropped':<8}  {each.type} {ids}: {each.rule}")
    return "\n".join(map(printable, lines))

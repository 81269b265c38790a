import csv
import json
import re
import sys
from collections.abc import Sequence
from datetime import date, datetime
from itertools import chain
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import click

from itemfold.analytics.columns import TOKENS
from itemfold.analytics.headings import Headings
from itemfold.analytics.usage import GROUPINGS, Group, add_up, usage_in_tables
from itemfold.analytics.warehouse import Warehouse, is_warehouse
from itemfold.cli.columns import table
from itemfold.cli.options import prices_option
from itemfold.cli.outputs import EventFiles
from itemfold.cli.progress import showing
from itemfold.cli.rollout_usage import usage_in_files
from itemfold.pricing.prices import Prices
from itemfold.pricing.total import Total, in_dollars
from itemfold.wire.printing import printable

DAY = click.DateTime(["%Y-%m-%d"])
TITLE_WIDTH = 50
FIGURES = ("responses", "input", "cached", "cache write", "output", "total", "dollars")
_NOT_TEXT_TO_A_SPREADSHEET = re.compile(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\d\s.,:/%eE+-]+$|(?i:true|false)$")


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--by",
    multiple=True,
    default=["day", "model"],
    show_default=True,
    help=f"Group the rows by {', '.join(GROUPINGS)} or label:KEY. You can repeat it.",
)
@click.option(
    "--format",
    "wanted",
    type=click.Choice(["table", "json", "csv"]),
    default="table",
    show_default=True,
    help="How to write the report.",
)
@click.option(
    "--timezone", metavar="ZONE", help="The zone in which days begin, such as Europe/Oslo. By default, this machine's."
)
@click.option("--since", type=DAY, help="The first day to count.")
@click.option("--until", type=DAY, help="The last day to count.")
@prices_option
def usage(
    paths: tuple[str, ...],
    by: tuple[str, ...],
    wanted: str,
    timezone: str | None,
    since: datetime | None,
    until: datetime | None,
    prices_file: Path | None,
) -> None:
    """Print tokens and dollars. Each response is counted once.

    Each PATH is a Codex home, a recording, the output of `fold`, or exported tables. Tables are reported with the
    dollars that they store, unless you give --prices.

    A project is the folder in which a session began. `--by session` adds each session's title, which tables have only
    if they were exported with --text. In a CSV, a name that a spreadsheet would take for a formula or a number gets a
    `'` in front.

    Exits 1, after printing, if a line or a file could not be read.
    """
    if not all(name in GROUPINGS or re.fullmatch("label:.+", name) for name in by):
        raise click.UsageError(f"--by takes {', '.join(GROUPINGS)} or label:KEY")
    try:
        zone = ZoneInfo(timezone) if timezone else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise click.UsageError("--timezone takes a name such as Europe/Oslo or UTC") from None
    files = [Path(path) for path in paths if not is_warehouse(path)]
    if missing := [path for path in files if not path.exists()]:
        raise click.UsageError(printable(f"{missing[0]} does not exist. Give a Codex home, a recording or tables"))
    by = (*by, "title") if "session" in by else by
    prices, source = Prices(prices_file), EventFiles.at(files, ["items", "activity"] if "title" in by else ["items"])
    headings = Headings() if {"project", "title"}.intersection(by) else None
    days = (since.date() if since else date.min, until.date() if until else date.max) if since or until else None
    with showing("Reading", source.progress):
        in_files = usage_in_files(source, headings)
    has_faults = source.report_faults()
    in_tables = [
        usage_in_tables(Warehouse(path), headings, as_priced=not prices_file) for path in paths if is_warehouse(path)
    ]
    with showing("Adding up"):
        totals, whole = add_up(chain(in_files, *in_tables), by, prices, zone, days, headings or Headings())
    {"table": _print_table, "json": _print_json, "csv": _print_csv}[wanted](by, totals, whole)
    if whole.unpriced:
        names = printable(", ".join(sorted(whole.unpriced)))
        click.echo(
            f"No price is known for {names}. Those tokens are counted, but not their cost. Add it with --prices",
            err=True,
        )
    if has_faults:
        sys.exit(1)


def _fields(total: Total) -> dict[str, Any]:
    tokens = {name: getattr(total.usage, name) for name in TOKENS}
    return {"responses": total.responses, **tokens, "dollars": total.dollars, "unpriced": sorted(total.unpriced)}


def _print_json(by: tuple[str, ...], totals: dict[Group, Total], whole: Total) -> None:
    rows = [dict(zip(by, group, strict=True)) | _fields(total) for group, total in totals.items()]
    click.echo(json.dumps({"rows": rows, "total": _fields(whole)}, default=float))


def _print_csv(by: tuple[str, ...], totals: dict[Group, Total], whole: Total) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_in_order(by, by, list(_fields(whole))))
    for group, total in totals.items():
        names = [value if name in ("day", "month") else _as_text(value) for name, value in zip(by, group, strict=True)]
        dollars = None if total.dollars is None else format(total.dollars.normalize(), "f")
        fields = _fields(total) | {"dollars": dollars, "unpriced": _as_text(" ".join(sorted(total.unpriced)))}
        writer.writerow(_in_order(by, names, list(fields.values())))


def _in_order(by: tuple[str, ...], names: Sequence[Any], figures: Sequence[Any]) -> list[Any]:
    """Return a row's cells, with any title last."""
    keys = len(by) - ("title" in by)
    return [*names[:keys], *figures, *names[keys:]]


def _as_text(value: str | None) -> str:
    text = printable(value or "")
    return f"'{text}" if _NOT_TEXT_TO_A_SPREADSHEET.match(text) else text


def _print_table(by: tuple[str, ...], totals: dict[Group, Total], whole: Total) -> None:
    def figures(total: Total) -> list[str]:
        counts = [total.responses, *(getattr(total.usage, name) for name in TOKENS if "reasoning" not in name)]
        return [*(f"{count:,}" for count in counts), in_dollars(total.dollars, total.unpriced)]

    def shortened(group: Group) -> list[str | None]:
        return [text[:TITLE_WIDTH] if text and name == "title" else text for name, text in zip(by, group, strict=True)]

    rows = [_in_order(by, shortened(group), figures(total)) for group, total in totals.items()]
    last = _in_order(by, ["all", *[""] * (len(by) - 1)], figures(whole))
    click.echo(table(_in_order(by, by, FIGURES), [*rows, last], FIGURES) if rows else "no usage")

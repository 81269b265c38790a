import json
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import get_args

import click
import msgspec

from itemfold.blobs.store import Blobs
from itemfold.cache.history import HistoryVerdict
from itemfold.cache.http.client import DEFAULT_URL, RemoteCache
from itemfold.cache.listing import DEFAULT_LIMIT, MAX_LIMIT, Filter, Listing, Page, Summary, decode_cursor, parse_time
from itemfold.cache.loading import loaded
from itemfold.cache.scope import EVERYTHING
from itemfold.cache.search.indexer import Indexer
from itemfold.cli.columns import table
from itemfold.cli.options import (
    bearer_token,
    blobs_option,
    label_option,
    prices_option,
    setting,
    token_file_option,
    utf8,
)
from itemfold.cli.outputs import EventFiles
from itemfold.pricing.prices import Prices
from itemfold.pricing.total import in_dollars
from itemfold.wire.decoding import WITH_ACTIVITY

COLUMNS = ("session", "last activity", "verdict", "items", "tokens", "dollars", "labels", "title")
_TITLE_WIDTH = 50


def local_time(text: str) -> int:
    try:
        return parse_time(text, None)
    except (ValueError, OverflowError):
        raise click.BadParameter("give a date or a time, such as 2026-03-01 or 2026-03-01T14:30") from None


@click.command()
@click.argument("path", metavar="[PATH]", required=False, type=click.Path(exists=True, path_type=Path))
@setting("--cache-url", default=DEFAULT_URL, help="The cache to ask, if you give no PATH.")
@token_file_option
@label_option("List only sessions with this label. If you repeat it, all must match.", variable=False)
@click.option(
    "--verdict", type=click.Choice(get_args(HistoryVerdict)), help="List only sessions whose history has this verdict."
)
@click.option("--search", type=utf8, metavar="TEXT", help="Find words that were said, or a part of an id or a label.")
@click.option("--since", type=local_time, metavar="TIME", help="List only sessions last active at this time or later.")
@click.option("--until", type=local_time, metavar="TIME", help="List only sessions last active before this time.")
@blobs_option
@prices_option
@click.option(
    "--limit",
    type=click.IntRange(1, MAX_LIMIT),
    default=DEFAULT_LIMIT,
    show_default=True,
    help="The most sessions to list.",
)
@click.option("--after", help="Print the next page. The previous page ends with the value to give.")
@click.option("--json", "as_json", is_flag=True, help="Print the page as the cache serves it.")
def sessions(
    path: Path | None,
    cache_url: str,
    token_file: Path | None,
    labels: dict[str, str],
    verdict: str | None,
    search: str | None,
    since: int | None,
    until: int | None,
    blobs: str | None,
    prices_file: Path | None,
    limit: int,
    after: str | None,
    as_json: bool,
) -> None:
    """List and search sessions, newest first.

    PATH is a Codex home, a recording, or the output of `fold`. Without it, the command asks a cache.

    A TIME is ISO 8601, such as 2026-03-01 or 2026-03-01T14:30, and is local time unless it names a zone.
    """
    wanted = Filter(labels=labels, verdict=verdict, since_ms=since, until_ms=until, limit=limit)
    try:
        wanted.after = decode_cursor(after) if after else wanted.after
    except ValueError:
        raise click.UsageError("--after takes the value that the previous page printed at its end") from None
    if path:
        page = _page_of_files(path, wanted, search, Blobs(blobs) if blobs else None, Prices(prices_file))
    else:
        given = {"verdict": verdict, "search": search, "since": since, "until": until, "limit": limit, "after": after}
        query = [
            *(("label", f"{k}={v}") for k, v in labels.items()),
            *(pair for pair in given.items() if pair[1] is not None),
        ]
        page = RemoteCache(cache_url, bearer_token(token_file)).page(query)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(page)))
        return
    click.echo(table(COLUMNS, map(_row, page.sessions), COLUMNS[3:6]) if page.sessions else "no sessions")
    if hits := [
        [each.session, hit.turn_id, hit.kind, hit.snippet] for each in page.sessions for hit in each.hits or ()
    ]:
        click.echo("\n" + table(("session", "turn", "in", "text"), hits))
    if page.indexing:
        click.echo(f"Sessions that are still to be indexed, and may match too: {page.indexing:,}", err=True)
    if page.next:
        click.echo(f"There are more: add --after {page.next}", err=True)


def _page_of_files(path: Path, wanted: Filter, search: str | None, blobs: Blobs | None, prices: Prices) -> Page:
    with loaded(EventFiles.at([path], WITH_ACTIVITY).read()) as database, closing(Indexer(database, blobs)) as indexer:
        if search:
            indexer.index_everything()
        prepared = indexer.search(search) if search else None
        return Listing(prices).page(database, EVERYTHING, wanted, lambda _: False, search=prepared)


def _row(summary: Summary) -> list[object]:
    moment = None
    with suppress(ValueError, OverflowError):
        moment = summary.last_activity_ms and f"{datetime.fromtimestamp(summary.last_activity_ms / 1000):%F %R}"
    tokens, dollars = "not recorded", None
    if summary.has_usage:
        tokens, dollars = f"{summary.tokens:,}", in_dollars(summary.dollars, summary.unpriced)
    labels, title = " ".join(map("=".join, summary.labels.items())), summary.title[:_TITLE_WIDTH]
    return [summary.session, moment, summary.verdict, f"{summary.items:,}", tokens, dollars, labels, title]

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import get_args

import click
import msgspec

from itemfold.cache.history import HistoryVerdict
from itemfold.cache.http.client import DEFAULT_URL, RemoteCache
from itemfold.cache.listing import DEFAULT_LIMIT, MAX_LIMIT, Filter, Listing, Summary, decode_cursor
from itemfold.cache.loading import loaded
from itemfold.cache.scope import EVERYTHING
from itemfold.cli.columns import table
from itemfold.cli.options import bearer_token, label_option, setting, token_file_option
from itemfold.cli.outputs import EventFiles
from itemfold.wire.decoding import WITH_ACTIVITY

COLUMNS = ("session", "last activity", "verdict", "items", "tokens", "echoes", "labels")


@click.command()
@click.argument("path", metavar="[DIR]", required=False, type=click.Path(exists=True, path_type=Path))
@setting("--cache-url", default=DEFAULT_URL, help="The cache to ask, if there is no DIR.")
@token_file_option
@label_option("Only sessions with this label. Repeat it.", variable=False)
@click.option("--verdict", type=click.Choice(get_args(HistoryVerdict)))
@click.option("--search", default="", help="Part of the id, of a label's value or of the first prompt's start.")
@click.option("--limit", type=click.IntRange(1, MAX_LIMIT), default=DEFAULT_LIMIT, show_default=True)
@click.option("--after", help="Go on after an earlier page.")
@click.option("--json", "as_json", is_flag=True, help="Print the page as the cache serves it.")
def sessions(
    path: Path | None,
    cache_url: str,
    token_file: Path | None,
    labels: dict[str, str],
    verdict: str | None,
    search: str,
    limit: int,
    after: str | None,
    as_json: bool,
) -> None:
    """List sessions, newest first: a cache's, or those in the output of `fold`, a recording or rollouts."""
    wanted = Filter(labels=labels, verdict=verdict, search=search, limit=limit)
    try:
        wanted.after = decode_cursor(after) if after else wanted.after
    except ValueError:
        raise click.UsageError("--after takes what an earlier page ended with") from None
    if path:
        with loaded(EventFiles.at([path], WITH_ACTIVITY).read()) as database:
            page = Listing().page(database, EVERYTHING, wanted, lambda _: False)
    else:
        given = {"verdict": verdict, "search": search, "limit": limit, "after": after}
        query = [*(("label", f"{k}={v}") for k, v in labels.items()), *(pair for pair in given.items() if pair[1])]
        page = RemoteCache(cache_url, bearer_token(token_file)).page(query)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(page)))
        return
    click.echo(table(COLUMNS, map(_row, page.sessions), COLUMNS[3:6]) if page.sessions else "no sessions")
    if page.next:
        click.echo(f"There are more: add --after {page.next}", err=True)


def _row(summary: Summary) -> list[object]:
    moment = None
    with suppress(ValueError, OverflowError):
        moment = summary.last_activity_ms and f"{datetime.fromtimestamp(summary.last_activity_ms / 1000):%F %R}"
    counts = (f"{count:,}" for count in (summary.items, summary.tokens, summary.echoes))
    return [summary.session, moment, summary.verdict, *counts, " ".join(map("=".join, summary.labels.items()))]

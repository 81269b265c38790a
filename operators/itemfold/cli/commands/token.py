from pathlib import Path

import click

from itemfold.cache.http.tokens import sign
from itemfold.cli.options import label_option, signing_key, signing_key_file_option, utf8


@click.command()
@click.option(
    "--session",
    metavar="ID",
    type=utf8,
    help="The one session that the token opens. Without --label, it opens nothing once a second owner has used the id.",
)
@label_option("The token opens sessions with this label. If you repeat it, all must match.", variable=False)
@click.option(
    "--seconds",
    type=click.IntRange(1, 366 * 86_400),
    default=3600,
    show_default=True,
    help="How long the token is valid. It cannot be revoked.",
)
@signing_key_file_option
def token(session: str | None, labels: dict[str, str], seconds: int, signing_key_file: Path | None) -> None:
    """Print a token for the cache that is limited to a session or to labels."""
    if not (session or labels):
        raise click.UsageError("give --session or --label, to say what the token opens")
    if not (key := signing_key(signing_key_file)):
        raise click.UsageError("give the cache's key with --signing-key-file or ITEMFOLD_SIGNING_KEY")
    click.echo(sign(key, session, labels, seconds))

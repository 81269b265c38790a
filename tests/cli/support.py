import json

from click.testing import CliRunner

from itemfold.cli.main import main


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def lines(*messages):
    return b"".join(json.dumps(message, ensure_ascii=False).encode() + b"\n" for message in messages)


def outputs(folder):
    return {path.stem: path.read_bytes() for path in folder.iterdir()}

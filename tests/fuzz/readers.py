"""Coverage-guided fuzzing of the input readers. It needs atheris, which is no dependency:

pip install --target /tmp/atheris atheris
PYTHONPATH=/tmp/atheris python -m tests.fuzz.readers TARGET CORPUS_DIR -max_total_time=60
"""

import json
import logging
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import jwt

with atheris.instrument_imports(include=["itemfold"]):
    from itemfold import ItemfoldError
    from itemfold.analytics.batch import ExportOptions
    from itemfold.analytics.masking import Masker
    from itemfold.analytics.warehouse import Warehouse
    from itemfold.cache.history import Histories
    from itemfold.cache.http.tokens import ALGORITHM, verify
    from itemfold.cache.listing import Filter, Listing
    from itemfold.cache.loading import loaded
    from itemfold.cache.scope import EVERYTHING
    from itemfold.cache.transcript.conversation import TranscriptBuilder
    from itemfold.cache.transcript.writing import write_transcript
    from itemfold.capture.files import read_records
    from itemfold.capture.traffic import Traffic
    from itemfold.capture.transports.interceptor import with_raw_events
    from itemfold.pricing.prices import Prices
    from itemfold.wire.decoding import WITH_ACTIVITY
    from itemfold.wire.events import Usage

from tests.core.chat import Wire

TESTS = Path(__file__).parents[1]
SEED_BYTES = 6000
SCRATCH = tempfile.TemporaryDirectory()
ODD_VALUES = (None, True, 0, -1, 1.5, 1e308, 2**63, -(2**64), "", "x", "\0", "x" * 300, [], [None], [[]], {}, {"x": {}})
KEY = "k" * 32
TOKEN = b'{"aud":"itemfold","exp":4000000000,"session":"s","labels":{"tenant":"acme"}}'
PRICES = b'["m"]\ninput = 1.25\ncached_input = 0.1\noutput = 10\nabove.272000 = {input = 2.5, output = 15}\n'


def fold_messages(data):
    wire = Wire(restoring=False)
    for line in data.split(b"\n"):
        wire.fold(line)
    wire.fold({"method": "harness/sessionClosed"})
    assert not any(wire.gauges.values())


def folded(data):
    wire = Wire(restoring=False)
    for line in data.split(b"\n"):
        wire.fold(line)
    return [(topic, event) for topic, event in wire.emitted if topic in WITH_ACTIVITY]


def show(data):
    with loaded(folded(data), "chat") as database:
        for summary in Listing().page(database, EVERYTHING, Filter(), lambda _: False).sessions:
            if summary.verdict:
                Histories(database).history(summary.session, view="model")
            write_transcript(TranscriptBuilder(database, summary.session), "json", len)
            write_transcript(TranscriptBuilder(database, summary.session), "markdown", len)


def export(data):
    events = [event for topic, event in folded(data) if topic != "identities"]
    with tempfile.TemporaryDirectory() as folder:
        Warehouse(folder, create=True).commit(events, {}, ExportOptions(Masker()))


def tap(data):
    """Each side gets each line, so that any request can be answered."""
    traffic = Traffic(lambda *_: None, lambda *_: None)
    for line in data.split(b"\n"):
        with suppress(ItemfoldError):
            traffic.select("client", with_raw_events(line))
        traffic.select("server", line)


def check_token(data):
    verify(KEY, data)
    scope = verify(KEY, jwt.PyJWS().encode(data, KEY, ALGORITHM).encode())
    assert scope is None or scope.session or scope.labels


def price(data):
    (path := Path(SCRATCH.name) / "prices.toml").write_bytes(data)
    with suppress(ItemfoldError):
        cost = Prices(path).cost("m", None, Usage(input_tokens=300_000, cached_input_tokens=9, output_tokens=9), None)
        assert cost is None or cost >= 0


def fold_files(data):
    """A NUL starts another file, so that a rollout can have a parent."""
    paths = []
    for number, content in enumerate(data.split(b"\0", 2)):
        paths.append(Path(SCRATCH.name) / f"{number}.jsonl")
        paths[-1].write_bytes(content)
    wire = Wire(restoring=False)
    with suppress(ItemfoldError):
        for record in read_records(paths, max_record_bytes=2048):
            wire.take(record)


def places_in(value):
    for key, inner in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
        yield value, key
        yield from places_in(inner)


def mutate(data, max_size, seed):
    """Half the time it changes one JSON value, since a change of bytes seldom gets past the parser."""
    chance, lines = random.Random(seed), data.split(b"\n")
    number = chance.randrange(len(lines))
    with suppress(ValueError, IndexError, RecursionError):
        holder, key = chance.choice(list(places_in(message := json.loads(lines[number]))))
        if chance.random() < 0.5:
            holder[key] = chance.choice(ODD_VALUES)
            lines[number] = json.dumps(message).encode()
            return b"\n".join(lines)[:max_size]
    return atheris.Mutate(data, max_size)


def short_lines(path):
    return [line for line in path.read_bytes().splitlines(keepends=True) if len(line) < 900]


def message_seeds(wrap=b"%s"):
    for path in sorted((TESTS / "recordings").rglob("*.jsonl")):
        text = b"".join(wrap % line.rstrip() + b"\n" for line in short_lines(path))
        yield from (text[:SEED_BYTES], text[-SEED_BYTES:])


def line_seeds():
    return message_seeds(b'{"session":"s","direction":"server","message":%s}')


def rollout_seeds():
    for folder in sorted((TESTS / "capture" / "rollouts").iterdir()):
        files = [
            path.read_bytes().partition(b"\n")[0] + b"\n" + b"".join(short_lines(path)[1:][-14:])
            for path in sorted(folder.iterdir())
        ]
        yield from (files[0] + b"\0" + file for file in files)


TARGETS = {
    "messages": (fold_messages, message_seeds),
    "lines": (fold_files, line_seeds),
    "rollouts": (fold_files, rollout_seeds),
    "tap": (tap, message_seeds),
    "transcripts": (show, message_seeds),
    "export": (export, message_seeds),
    "tokens": (check_token, lambda: [TOKEN]),
    "prices": (price, lambda: [PRICES]),
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv.pop(1)]
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    logging.disable()
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}-"], target, custom_mutator=mutate)
    atheris.Fuzz()

"""Coverage-guided fuzzing of the input readers. It needs atheris, which is no dependency:

pip install --target /tmp/atheris atheris
PYTHONPATH=/tmp/atheris python -m tests.fuzz.readers messages|lines|rollouts CORPUS_DIR -max_total_time=60
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["itemfold"]):
    from itemfold import ItemfoldError
    from itemfold.capture.files import read_records

from tests.core.chat import Wire

TESTS = Path(__file__).parents[1]
SEED_BYTES = 6000
SCRATCH = tempfile.TemporaryDirectory()


def fold_messages(data):
    wire = Wire(restoring=False)
    for line in data.split(b"\n"):
        wire.fold(line)
    wire.fold({"method": "harness/sessionClosed"})
    assert not any(wire.gauges.values())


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


def short_lines(path):
    return [line for line in path.read_bytes().splitlines(keepends=True) if len(line) < 900]


def message_seeds(wrap=b"%s"):
    for path in sorted((TESTS / "recordings").glob("*.jsonl")):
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
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv.pop(1)]
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}-"], target)
    atheris.Fuzz()

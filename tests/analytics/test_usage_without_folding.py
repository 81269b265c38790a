"""`usage` counts rollouts without folding them, and gets what the full fold does."""

from pathlib import Path

import pytest

from itemfold.analytics.headings import Headings
from itemfold.analytics.usage import usage_in_events
from itemfold.cli.outputs import EventFiles
from itemfold.cli.rollout_usage import usage_in_files
from itemfold.core.folder import Folder
from tests.bench.home import write_home
from tests.capture.journey import Journey
from tests.cli.support import run

TESTS = Path(__file__).parents[1]
RECORDINGS = sorted(path for path in (TESTS / "recordings").rglob("*.jsonl") if not path.stem.endswith(".parent"))


def once(records):
    first = {}
    return [record for record in records if first.setdefault(record.key, record) is record]


def counted(*paths):
    """Return each response's key, session, time, model, tier, labels and tokens, which both ways must agree on."""
    topics, headings = ["items", "activity"], [Headings(), Headings()]
    quick = usage_in_files(EventFiles.at(paths, topics), headings[0])
    full = usage_in_events((event for _, event in EventFiles.at(paths, topics).events()), headings[1])
    assert once(quick) == once(full)
    assert all(headings[0].of(r.session, r.labels) == headings[1].of(r.session, r.labels) for r in quick)
    return once(quick)


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_recording(path):
    counted(path, *filter(Path.exists, [path.with_suffix(".parent.jsonl")]))


@pytest.mark.parametrize("home", sorted((TESTS / "capture/rollouts").iterdir()), ids=lambda path: path.name)
def test_the_rollouts_of_a_real_server(home):
    assert counted(home)


@pytest.mark.parametrize("seed", range(12))
def test_a_journeys_home_alone_and_beside_its_tap(tmp_path, seed):
    journey = Journey(tmp_path, seed).run(steps=14)
    for paths in ([journey.home], [journey.home, journey.tapped]):
        assert sum(record.usage.total_tokens for record in counted(*paths)) == journey.tokens


@pytest.mark.parametrize("saved", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n")])
def test_a_generated_home_with_a_fork_however_it_was_saved(tmp_path, saved):
    wanted = write_home(tmp_path, 10, turns=1)
    for path in tmp_path.rglob("*.jsonl"):
        path.write_bytes(saved(path.read_bytes()))
    records = counted(tmp_path)
    assert (len(records), sum(record.usage.total_tokens for record in records)) == wanted


def test_an_ordinary_home_is_not_folded(tmp_path, monkeypatch):
    responses, _ = write_home(tmp_path, 10, turns=1)
    monkeypatch.setattr(Folder, "fold", None)
    assert len(usage_in_files(EventFiles.at([tmp_path], ["items"]), Headings())) == responses


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"last_token_usage":{"input_tokens":', b'"last_token_usage":{"input_tokens":-'),
        (b'"last_token_usage":{"input_tokens":', b'"last_token_usage":{"input_tokens":99999999999999999999'),
        (b'"model":', b'"other":'),
        (b'"model":"', b'"model":"' + b"x" * 5000),
        (b'"turn_id":"', b'"turn_id":"' + b"x" * 5000),
        (b'"session_meta"', b"session_meta"),
        (b'"type":"token_count"', b'"type":token_count'),
    ],
    ids=["negative", "huge", "no model", "long model", "long turn id", "bad header", "bad count"],
)
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_rollout_that_is_out_of_the_ordinary(tmp_path, old, new, is_copy):
    write_home(tmp_path, 2, turns=1)
    path = max(tmp_path.rglob("*.jsonl"))
    (tmp_path / path.name if is_copy else path).write_bytes(path.read_bytes().replace(old, new, 1))
    assert counted(tmp_path)


def test_a_damaged_item_is_still_reported(tmp_path):
    write_home(tmp_path, 1, turns=1)
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b'"type":"function_call",', b'"type":"function_call"', 1))
    done = run("usage", tmp_path)
    assert (done.exit_code, "could not be read: 1" in done.stderr) == (1, True)

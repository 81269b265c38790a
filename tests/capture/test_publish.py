import json

from tests.support.deployment import RECORDINGS

CLOSE = {"method": "harness/sessionClosed"}


def write(path, *lines):
    path.write_bytes(
        b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)
    )
    return path


def test_a_recording_arrives_byte_for_byte_under_its_files_name(deployment):
    recording = RECORDINGS / "warm-v169.jsonl"

    done = deployment.create_topics(3).itemfold("publish", recording)

    assert (done.returncode, done.stdout) == (0, f"published 80 records to {deployment.topic('raw')}\n")
    records = deployment.read("raw")
    assert [record.value() for record in records] == recording.read_bytes().splitlines()
    assert {record.key() for record in records} == {b"warm-v169"}


def test_sessions_go_where_javas_partitioner_puts_them_with_their_headers(deployment, tmp_path):
    sessions = [f"séance/{number}" for number in range(30)]
    headers = {"direction": "client", "connection": "c1", "sequence": 0}
    file = write(tmp_path / "many.jsonl", *({"session": name, "message": CLOSE, **headers} for name in sessions))

    deployment.create_topics(5).itemfold("publish", file)
    deployment.produce((session, CLOSE) for session in sessions)

    records = deployment.read("raw")
    assert len(records) == 60
    assert len({(record.key(), record.partition()) for record in records}) == 30
    expected = [("direction", b"client"), ("connection", b"c1"), ("sequence", b"0")]
    assert [record.headers() for record in records if record.headers()] == [expected] * 30


def test_large_and_broken_lines_keep_their_place(deployment, tmp_path):
    large = json.dumps({"method": "x", "params": "a" * 20_000_000}).encode()
    lines = [b'{"method":"a"}', large, b'{"method": "brok', b'{"method":"\xff"}', b'{"method":"z"}']

    done = deployment.create_topics().itemfold("publish", write(tmp_path / "s.jsonl", *lines))

    assert done.returncode == 0
    assert [record.value() for record in deployment.read("raw")] == lines


def test_a_line_that_cannot_be_sent_is_reported_and_leaves_a_stub(deployment, tmp_path):
    huge = {"session": "s", "message": {"method": "x", "params": "a" * 50_000}}
    odd = {"session": "s", "message": CLOSE, "sequence": "seven"}
    file = write(tmp_path / "s.jsonl", huge, odd, CLOSE)

    done = deployment.create_topics().itemfold("publish", file, "--max-record-bytes", 2000)

    assert done.returncode == 1
    assert [line.split(": ")[0] for line in done.stderr.splitlines()] == [f"{file}:1", f"{file}:2"]
    assert [record.value() for record in deployment.read("raw")] == [
        b'{"method":"x","params":{"threadId":null,"lostByPublisher":"too large","size":50058',
        json.dumps(odd).encode()[:-1],
        json.dumps(CLOSE).encode(),
    ]


def test_a_missing_topic_is_one_clear_line(deployment):
    done = deployment.itemfold("publish", RECORDINGS / "warm-v169.jsonl")

    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "itemfold topics create" in done.stderr

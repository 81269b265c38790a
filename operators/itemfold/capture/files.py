"""Reading files of messages, one a line, as records."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import msgspec

from itemfold.capture.lines import STDIN, LineReader, NumberedLine, Opener, display_name, is_object, open_binary
from itemfold.capture.markers import methods_named_in
from itemfold.capture.owners import Owner, OwnerError
from itemfold.capture.rollouts.families import Family, OwnerOptions, find_families, read_families
from itemfold.capture.rollouts.files import Rollout, find_rollouts, open_rollout, recognize
from itemfold.capture.rollouts.reader import Report
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods
from itemfold.wire.labels import checked_labels
from itemfold.wire.records import MAX_RECORD_BYTES, Defect, Line, Record

LINES_TO_JUDGE_BY = 3

_OBJECTS_ON_ONE_LINE = re.compile(rb"\}[ \t]*\r+[ \t]*\{")
_LABELS = methods.LABELS.encode()
_decode_line = msgspec.json.Decoder(Line).decode
_TEXT = rb'"(?:[^"\\]|\\.){0,2048}+"'
_LEADING_SESSION = re.compile(rb'\{\s*"session"\s*:\s*(%b)(?:,"labels":(\{(?:%b:%b,?)*+\}))?' % (_TEXT, _TEXT, _TEXT))
_AS_A_TAP_WRITES = re.compile(
    _LEADING_SESSION.pattern + rb',.{1,8192}?,"previous":(?:null|"[^"]*"),"message":(?P<message>.*)\}'
)


def expand(paths: Iterable[Path]) -> list[Path]:
    """List the files to read, in order. A folder stands for its rollouts or, if it has none, for its .jsonl files."""
    return [file for path in paths for file in (_folder_files(path) if path != STDIN and path.is_dir() else [path])]


def _folder_files(folder: Path) -> list[Path]:
    # A Codex home also holds history.jsonl and other files that are not conversations.
    if not (files := find_rollouts(folder) or sorted(folder.glob("*.jsonl"))):
        raise ItemfoldError(
            f"{display_name(folder)} holds no rollouts and no .jsonl files. Give a Codex home or a recording"
        )
    return files


def read_records(
    paths: Iterable[Path],
    session: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    opener: Opener = open_binary,
    *,
    sessions: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    beside_spool: Path | None = None,
    report: Report | None = None,
    chunks: bool = False,
) -> Iterator[Record]:
    """Stream the files' records: the rollouts' first, and then the others' in the order given.

    Bare lines belong to `session`, or else to their file's name. `sessions` has those of rollouts, by thread.
    Every record gets the `labels`. A rollout's owner may be remembered in its home, or `beside_spool`.
    With a `report`, a file that cannot be read is noted there, and does not raise.
    With `chunks`, the rollouts' own lines are given too, which only a restore needs.
    """
    options = OwnerOptions(session, sessions or {}, labels or {}, beside_spool)
    rollouts, others = [], []
    for path in paths:
        if rollout := as_rollout(path, max_record_bytes, opener):
            rollouts.append(rollout)
        else:
            records = _other_records(path, opener, options, report, max_record_bytes)
            others.append(_reported(_with_labels(records, labels, report) if labels else records, report))
    of_rollouts = read_families(find_families(rollouts), options, report, max_record_bytes, chunks=chunks)
    yield from _numbered(chain(of_rollouts, *others))


def _numbered(records: Iterable[Record]) -> Iterator[Record]:
    """Set each record's offset, on which public ids depend. It counts its own session's records, other than labels."""
    counts = Counter[object]()
    for record in records:
        owner = (record.session, *sorted(record.labels.items())) if record.labels else record.session
        record.offset, value = counts[owner], record.value or b""
        if value.find(_LABELS) < 0 or methods_named_in(value) != [methods.LABELS]:
            counts[owner] += 1
        yield record


def _with_labels(records: Iterable[Record], labels: Mapping[str, str], report: Report | None) -> Iterator[Record]:
    """Add the labels to each record's own. The records of an owner that they contradict are left out."""
    refused = set[Owner]()
    for record in records:
        owner = Owner.of_record(record)
        try:
            record.labels = owner.confirmed(None, labels).labels
        except OwnerError as error:
            if report is None:
                raise
            if owner not in refused:
                report.bad_files.append(f"{record.source}:{record.line}: left out this owner's lines: {error}")
            refused.add(owner)
        else:
            yield record


def as_rollout(path: Path, limit: int = MAX_RECORD_BYTES, opener: Opener = open_binary) -> Rollout | None:
    """Return the rollout at this path, if it is a file that begins with a header."""
    with suppress(OSError):  # It comes again when the file is read.
        return open_rollout(path, limit, opener) if path != STDIN and path.is_file() else None
    return None


def _reported(records: Iterator[Record], report: Report | None) -> Iterator[Record]:
    try:
        yield from records
    except (OSError, ItemfoldError) as error:
        if report is None:
            raise
        report.bad_files.append(str(error))


def _other_records(
    path: Path, opener: Opener, options: OwnerOptions, report: Report | None, limit: int
) -> Iterator[Record]:
    """Read a recording, or a rollout that is piped, bare or damaged."""
    rest, source = LineReader(limit).read_path(path, opener), display_name(path)
    if not (start := list(islice(rest, 1))):
        return
    if not (is_sound := is_object(start[0][1])):
        start += islice(rest, LINES_TO_JUDGE_BY)
        if layout := _other_layout(start):
            raise ItemfoldError(f"{source} is not JSON Lines: {layout}")
    if rollout := recognize(path, start, limit):
        lacks_header = is_sound and not rollout.header.timestamp.timestamp()
        rollout.stream = chain([(1, b"", None)] if lacks_header else [], start, rest)
        yield from read_families([Family([rollout])], options, report, limit)
    else:
        yield from _stream_records(chain(start, rest), source, options.session)


def _stream_records(lines: Iterator[NumberedLine], source: str, session: str | None) -> Iterator[Record]:
    session = session or Path(source.removesuffix(".zst")).stem
    for number, line, defect in lines:
        record = Record(session, line, 0, None, source, None, number)
        if defect:
            record.defect = defect
            _salvage_session(record, line)
        elif line.find(b'"message"') >= 0:
            _unwrap(record, line)
        yield record


def _unwrap(record: Record, text: bytes) -> None:
    try:
        line = _decode_line(text)
    except msgspec.ValidationError as error:
        record.defect = Defect("wrong_shape", str(error))
        _salvage_session(record, text)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        _salvage_session(record, text)  # The core meets the same fault, and names it.
        # A marker of a loss is cut short, and has its place in the chain.
        if found := _AS_A_TAP_WRITES.fullmatch(text):
            with suppress(ValueError):
                _take_headers(record, _decode_line(text[: found.start("message")] + b"null}"), found["message"])
    else:
        if line.message:
            _take_headers(record, line, bytes(line.message))


def _take_headers(record: Record, line: Line, value: bytes) -> None:
    record.session, record.value, record.previous = line.session or record.session, value, line.previous
    record.direction, record.connection, record.sequence = line.direction, line.connection, line.sequence
    try:
        record.labels = checked_labels(line.labels) if line.labels else None
    except ValueError as error:
        record.defect = Defect("wrong_shape", str(error))


def _salvage_session(record: Record, text: bytes) -> None:
    """Take the session from a broken line, so that it learns of the loss."""
    if found := _LEADING_SESSION.match(text):
        with suppress(ValueError):
            record.session = msgspec.json.decode(found[1], type=str)
            record.labels = checked_labels(msgspec.json.decode(found[2])) if found[2] else None


def _other_layout(start: list[NumberedLine]) -> str | None:
    """Say why the whole file is not JSON Lines, and how to put it right. None if only a line is at fault."""
    first, *others = (line for _, line, _ in start)
    if first.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"{\0", b"\0{")):
        return "it is UTF-16. Save it as UTF-8"
    if _OBJECTS_ON_ONE_LINE.search(first):
        return "its lines end in CR alone. Save it with LF or CRLF"
    if first == b"[" or (first.startswith(b"[") and (first.endswith(b",") or not any(map(is_object, others)))):
        return "it is one JSON array. `jq -c '.[]'` gives one object a line"
    if first == b"{" and others and others[0].startswith(b'"'):
        return "its objects are spread over several lines. `jq -c .` gives one a line"
    return None

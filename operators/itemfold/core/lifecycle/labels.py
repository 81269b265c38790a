"""A session's labels. Access rests on them, so one that is set never changes."""

from itemfold.core.model.session import Session
from itemfold.wire.events import SessionLabelled
from itemfold.wire.labels import MAX_LABELS, RULE
from itemfold.wire.records import Defect


def add_labels(session: Session, labels: dict[str, str]) -> Defect | None:
    """Take them all, or say why none can be taken."""
    known = session.head.labels
    if changed := [key for key in labels if known.get(key, labels[key]) != labels[key]]:
        return Defect("label_conflict", f"the label {changed[0]} has another value already")
    if len(known | labels) > MAX_LABELS:
        return Defect("wrong_shape", RULE)
    if not labels.keys() <= known.keys():
        session.head.labels = dict(sorted((known | labels).items()))
        announce_labels(session)
    return None


def announce_labels(session: Session) -> None:
    if session.head.epoch and session.head.labels:
        session.emit("items", SessionLabelled(labels=session.head.labels))

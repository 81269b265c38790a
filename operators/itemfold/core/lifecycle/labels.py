"""A session's labels. Access rests on them, so one that is set never changes."""

from itemfold.core.model.session import Session
from itemfold.wire.events import SessionLabelled
from itemfold.wire.labels import MAX_LABELS, RULE, conflicting_key
from itemfold.wire.records import Defect


def why_not_its_labels(session: Session, labels: dict[str, str]) -> Defect | None:
    known = session.head.labels
    if key := conflicting_key(labels, known):
        return Defect("label_conflict", f"the label {key} has another value already")
    return Defect("wrong_shape", RULE) if len(known | labels) > MAX_LABELS else None


def add_labels(session: Session, labels: dict[str, str]) -> None:
    """Take labels against which `why_not_its_labels` has nothing."""
    known = session.head.labels
    if not labels.keys() <= known.keys():
        if session.head.epoch and session.head.first_labels is None:  # An earlier release has not noted them.
            session.head.first_labels = known
        session.head.labels = dict(sorted((known | labels).items()))
        announce_labels(session)


def announce_labels(session: Session) -> None:
    if session.head.epoch and session.head.labels:
        session.emit("items", SessionLabelled(labels=session.head.labels))

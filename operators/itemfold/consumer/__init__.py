"""Typed events from the output topics, and the rules for applying them."""

from itemfold.consumer import events
from itemfold.consumer.history import History
from itemfold.consumer.reading import Batch, EventsLost, consume, decode
from itemfold.kafka.connection import Connection
from itemfold.wire.decoding import Unreadable
from itemfold.wire.edits import Cut, Fork, Gap, Move, Put, edit_of
from itemfold.wire.erasures import Erasure, erasure_of
from itemfold.wire.jsontext import encode

__all__ = [
    "Batch",
    "Connection",
    "Cut",
    "Erasure",
    "EventsLost",
    "Fork",
    "Gap",
    "History",
    "Move",
    "Put",
    "Unreadable",
    "consume",
    "decode",
    "edit_of",
    "encode",
    "erasure_of",
    "events",
]

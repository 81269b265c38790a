"""The events' types. docs/events.md describes their fields."""

from itemfold.wire.events import *  # noqa: F403
from itemfold.wire.tolerant import UnknownEvent as UnknownEvent

"""A class for each type of event, such as `ItemAdded`, `TurnCompleted` and `Activity`.

A type from a later release comes as `UnknownEvent`, and a new reason or status comes as its string.
"""

from itemfold.wire.events import *  # noqa: F403
from itemfold.wire.tolerant import UnknownEvent as UnknownEvent

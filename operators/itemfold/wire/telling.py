"""The earlier name of `positions`."""

from itemfold.wire.positions import BACKFILL_CONNECTION
from itemfold.wire.positions import RolloutPosition as Telling

__all__ = ["BACKFILL_CONNECTION", "Telling"]

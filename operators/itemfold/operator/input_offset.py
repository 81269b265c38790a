"""Checks that a partition can go on from its stored input offset."""

from itemfold.errors import ItemfoldError
from itemfold.operator.cluster import ClusterSnapshot, partition_count_changed
from itemfold.state.format import Checkpoint


def find_gap(checkpoint: Checkpoint, snapshot: ClusterSnapshot, partition: int, available: range) -> str | None:
    """Return why going on would skip or repeat input, if it would."""
    metadata, offset = snapshot.metadata, checkpoint.next_offset
    if checkpoint.partitions not in (None, metadata.partitions):
        raise partition_count_changed(checkpoint.partitions or 0, metadata.partitions)
    if offset is None:
        if (folded := snapshot.group_offsets.get(partition, 0)) > 0:
            raise ItemfoldError(
                f"partition {partition} has been folded up to offset {folded}, but the state "
                "topic has nothing for it. Going on would emit everything again: reprocess under a new --prefix"
            )
        return None
    if checkpoint.input_topic_id != metadata.raw_topic_id:
        return "the raw topic has been recreated since its state was made"
    if offset < available.start:
        return f"input offsets {offset} to {available.start - 1} fell out of retention before they were folded"
    if offset > available.stop:
        return f"its state is at input offset {offset}, but the raw topic ends at {available.stop}"
    return None


def gap_error(partition: int, gap: str) -> ItemfoldError:
    return ItemfoldError(
        f"partition {partition}: {gap}. Run once with --accept-input-gap to go on from the earliest record and mark "
        "the partition's open sessions incomplete, or reprocess under a new --prefix"
    )

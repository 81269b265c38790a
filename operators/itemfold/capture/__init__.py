"""Getting events in: file readers, the tap and the publisher."""

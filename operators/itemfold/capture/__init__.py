"""Getting events in: file readers, the tap and the publisher.

A harness imports `Publisher` and `Connection` from `itemfold.capture.publisher`.
"""

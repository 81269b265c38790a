"""The running operator: one instance, and the partitions that it restores and folds."""

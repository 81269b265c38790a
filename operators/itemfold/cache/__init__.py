"""Getting a history back: the history builder and the cache service."""

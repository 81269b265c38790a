"""Sending logs to standard error. structlog is slow to load, so that waits for the first line."""

import logging
import sys
from functools import cached_property


class _LazyFormatter(logging.Formatter):
    def __init__(self, log_format: str) -> None:
        super().__init__()
        self._log_format = log_format

    @cached_property
    def _formatter(self) -> logging.Formatter:
        from itemfold.observe.logs import formatter

        return formatter(self._log_format)

    def format(self, record: logging.LogRecord) -> str:
        return self._formatter.format(record)


def configure(level: str = "info", log_format: str = "json") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LazyFormatter(log_format))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    # aiokafka logs payloads at debug and a line for each retry at error. Its failures reach us as exceptions.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    logging.getLogger("watchfiles").setLevel(logging.WARNING)  # It reports every change.
    logging.getLogger("asyncio").addFilter(_is_not_a_kafka_error)


def _is_not_a_kafka_error(record: logging.LogRecord) -> bool:
    """Filter out aiokafka's errors.

    A failed producer leaves its error on futures that nobody awaits, and asyncio would print each one.
    """
    return not (record.exc_info and type(record.exc_info[1]).__module__ == "aiokafka.errors")

"""Structured logs on standard error. Callers log counts, offsets and reasons, never a record's content."""

import logging
import sys

import structlog

log: structlog.stdlib.BoundLogger = structlog.get_logger("itemfold")


def configure(level: str = "info", log_format: str = "json") -> None:
    shared: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    renderer = structlog.processors.JSONRenderer() if log_format == "json" else structlog.processors.LogfmtRenderer()
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared))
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

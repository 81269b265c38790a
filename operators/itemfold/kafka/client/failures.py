"""Sorts aiokafka's errors by what the caller should do about them."""

from aiokafka import errors

from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Unreachable

KafkaError: type[Exception] = errors.KafkaError

_FATAL = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.ClusterAuthorizationFailedError,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTimestampError,
)


def cause_of(error: BaseException) -> BaseException:
    """Return the error's real cause. aiokafka wraps whatever its sender does not expect."""
    return error.__cause__ if type(error) is errors.KafkaError and error.__cause__ else error


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, _FATAL)


def is_outage(error: BaseException) -> bool:
    """Return whether an error may pass by itself. If Kafka has refused for good, raise that as an ItemfoldError."""
    if is_fatal(cause := cause_of(error)):
        raise ItemfoldError(f"Kafka refused: {cause}") from None
    return isinstance(error, Unreachable | errors.KafkaError | OSError)


def was_fenced(error: BaseException) -> bool:
    return isinstance(error, errors.ProducerFenced | errors.InvalidProducerEpoch)


def is_too_large(error: BaseException) -> bool:
    return isinstance(error, errors.MessageSizeTooLargeError | errors.RecordListTooLargeError)


def is_invalid_timestamp(error: BaseException) -> bool:
    return isinstance(error, errors.InvalidTimestampError)

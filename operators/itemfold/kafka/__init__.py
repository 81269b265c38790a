"""The operator on Kafka: topics, membership, restores and transactions."""

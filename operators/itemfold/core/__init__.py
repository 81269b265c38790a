"""The folding rules. No I/O, no clock, no Kafka, no Prometheus."""

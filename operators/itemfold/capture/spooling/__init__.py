"""Records on their way from a publisher to Kafka."""

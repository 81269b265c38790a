"""Wraps aiokafka, which no other package imports: reading, writing, membership and administration.

Each workaround for a fault of aiokafka is beside the code that needs it, or in `internals` if it uses private names.
One limit shapes the design: aiokafka's offset commits carry no group generation, so the consumer group cannot fence a
partition's old owner. Each partition has its own transactional id for that.
"""

"""Wraps aiokafka, which no other package imports: reading, writing, membership and administration.

Its traps are answered where they lie, and those that need its internals in `internals`. One shapes the whole design:
its offset commits carry no group generation, so the group fences nobody. A transactional id for each partition does.
"""

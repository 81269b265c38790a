"""Keeps every session outside the cache's database, which then holds only those in use.

The archive is a copy of the database at one set of Kafka offsets. A commit writes the sessions that have changed, and
then the next manifest, which only one replica can create. A replica commits only when it has read all that the last
manifest has, so nothing is lost or repeated, and nothing that was erased is written again.

Here a session is all that asked for one id: the session that has it, and those that were diverted from it.
"""

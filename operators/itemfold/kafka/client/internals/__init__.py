"""All use of aiokafka's internals, each with the fault or the cost that it avoids.

Only itemfold's own clients change: an object's class is swapped for a subclass, and aiokafka's stay as they are.
Importing this fails if a later aiokafka has dropped something that it relies on.
"""

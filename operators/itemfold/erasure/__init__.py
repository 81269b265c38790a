"""Finding sessions, having them erased, and checking that they are."""

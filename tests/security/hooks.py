"""Functions for --oauth-token-hook, which the command under test imports."""

import os
from pathlib import Path


def from_file():
    return Path(os.environ["TOKEN_FILE"]).read_text()


def broken():
    raise RuntimeError(f"the identity provider refused {from_file()}")


def expired():
    return "eyJhbGciOiJub25lIn0.eyJzdWIiOiJvcGVyYXRvciIsImV4cCI6MX0."  # {"alg":"none"}.{"sub":"operator","exp":1}


def forgetful():
    pass

"""The log format that the commands and the engine process share."""

import logging


def log_to_stderr(level: int) -> None:
    """Send the `stapes` logger's messages of at least `level` to standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("stapes").setLevel(level)

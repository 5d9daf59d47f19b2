"""CTranslate2 imports its converters' dependencies when it finds them. A deployment would not have them."""

import sys


def hide_converters() -> None:
    """Keeps their cost out of start-up time and memory."""
    sys.modules.update(dict.fromkeys(("torch", "transformers")))

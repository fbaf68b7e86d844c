"""The import swap, as a user would make it."""

import re


def swapped(source):
    source = re.sub(r"^(\s*)from ray\b", r"\1from tunefork", source, flags=re.MULTILINE)
    return re.sub(r"^(\s*)import ray$", r"\1import tunefork as ray", source, flags=re.MULTILINE)

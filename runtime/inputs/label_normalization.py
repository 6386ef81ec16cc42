"""Normalize labels, so that different spellings of one label compare equal."""

import re
import unicodedata

from tcc.runtime.escaping import unescape_formula


def normalize_label(label: str) -> str:
    """Return a comparison key for `label` that ignores case, spacing and a final period.

    All dashes compare equal, including the U+FFFD that CICIDS2017 has in place of a dash.
    """
    text = unicodedata.normalize("NFKC", unescape_formula(label)).casefold()
    text = re.sub("\x1b\\[[0-9;]*m|[\0\u200b\ufeff]", "", text)
    text = " ".join(re.sub("[\x96\u2010-\u2015\ufffd]", "-", text).split())
    return text.removesuffix(".") or text

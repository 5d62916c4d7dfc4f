"""What stored bytes mean: the table of formats, the page layout and the codecs."""

from kvcache.formats.table import FORMATS, Format, canonical, get

__all__ = ["FORMATS", "Format", "canonical", "get"]

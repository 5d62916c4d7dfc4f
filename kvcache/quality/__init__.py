"""What a cache's settings do to a model's predictions. `docs/quality.md` gives the method."""

from kvcache.quality.report import Report
from kvcache.quality.run import measure

__all__ = ["Report", "measure"]

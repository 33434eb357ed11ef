"""Drafters, and the one protocol that the compiler knows them by. See docs/drafters.md."""

from specc.drafters.layers import attend, earlier
from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage

__all__ = ["Drafter", "Stage", "attend", "earlier"]

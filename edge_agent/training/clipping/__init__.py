"""The sum of per-record gradients, each clipped: the one place where a record's influence is bound.

`choose` examines a model once. `clipper` cuts a batch into chunks and clips. `tape` and `layers`
run a chunk in one pass, and `gradients` holds the result in forms that are cheap to measure.
"""

from edge_agent.training.clipping.choose import choose_clipper
from edge_agent.training.clipping.clipper import Clipper

__all__ = ["Clipper", "choose_clipper"]

"""The sum of per-record gradients, each clipped: the one place where a record's influence is bound.

`choose` and `validate` examine a model once. `clipper` cuts a batch into chunks and clips.
`one_pass` runs a chunk, with the rules of `layers`, `norms` and `recurrent` writing to a `tape`,
and `gradients` holds the result in forms that are cheap to measure. Where `tracing` shows a model
to be a `chain` of `links`, those give the same result sooner.
"""

from edge_agent.training.clipping.choose import choose_clipper
from edge_agent.training.clipping.clipper import Clipper

__all__ = ["Clipper", "choose_clipper"]

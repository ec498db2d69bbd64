"""The errors that this package raises for bad input."""


class TransportError(ValueError):
    """A key, bundle or datagram cannot be used. The message says why, in words for an operator."""


class NewerFormatError(TransportError):
    """A later release could use it, so it must be neither replaced nor acknowledged."""

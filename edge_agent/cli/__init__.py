"""The command line. Commands import what they need when called, so that each starts fast."""

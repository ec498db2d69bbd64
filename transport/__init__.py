"""How do bytes move? Identities, sealed bundles, the link protocol, UDP and courier."""

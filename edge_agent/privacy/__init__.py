"""Tiers, the ledger and the randomness that the privacy promise rests on."""

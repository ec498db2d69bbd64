"""Offline-first, differentially private federated learning."""

"""Checks of the five promises, made as the simulation goes."""

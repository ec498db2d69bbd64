"""Secure rounds, in which the hub learns a cohort's sum and no member's update."""

"""The whole loop on one machine: real processes, keys and UDP, over an emulated bad link."""

"""What is remembered? Checkpoints, records, ledger, outbox, inbox and audit log."""

"""What the operator is shown, as plain data. Looking changes nothing and sends nothing."""

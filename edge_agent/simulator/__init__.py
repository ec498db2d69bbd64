"""A fleet of real nodes on virtual time. Only clocks, radios and perhaps training are faked."""

"""Files as users bring them: tables, records, orbits and calendars."""

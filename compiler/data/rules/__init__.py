"""Labels the events of a mixed capture, by rules or by a join to a connection table."""

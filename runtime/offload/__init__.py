"""Sends the events that a device does not accept to later tiers, and returns their verdicts."""

"""The edge agent, which reads packets or rows and prints a verdict for each event."""

"""The packet path: capture parsing, connection tracking, and session and flow extraction."""

"""The graph IR, and the code that builds, analyses, trains and rewrites graphs."""

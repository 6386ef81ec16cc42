"""Plans, fits and scores the detector of unknown events."""

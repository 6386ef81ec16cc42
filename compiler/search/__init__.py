"""Architecture search: strategies, workers, and the journal of trials."""

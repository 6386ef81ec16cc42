"""Statistics for decisions: alert forecasts, paired comparisons and repeated runs."""

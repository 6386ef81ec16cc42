"""`--state`: what the agent keeps on disk, so that a restart loses and repeats nothing."""

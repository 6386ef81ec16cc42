"""Input representations: encode a user's data identically for training and for inference."""

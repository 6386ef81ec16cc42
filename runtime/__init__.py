"""Feature extraction, inference and the deployed services. Never imports JAX or TensorFlow."""

"""Static analysis of a model: its signature, its costs and its budget."""

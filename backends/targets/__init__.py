"""CPU families and boards."""

"""The .tcspec language: parsing, validation, formatting and completion."""

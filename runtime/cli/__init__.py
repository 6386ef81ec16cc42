"""The commands that the light runtime includes. Each is a function in a module of its name."""

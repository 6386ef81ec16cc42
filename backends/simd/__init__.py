"""Compiles an int8 model to calls of vector kernels, for x86-64 and AArch64."""

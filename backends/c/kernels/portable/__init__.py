"""Portable C kernels: any op, any CPU and any scale."""

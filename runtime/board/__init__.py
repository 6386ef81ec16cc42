"""The host side of the serial protocol of tcc's firmware."""

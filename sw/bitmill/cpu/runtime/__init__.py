"""Compiling a program and running it in this process."""

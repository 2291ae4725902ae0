"""Designs that hold their one model and need no host: pixels in, and answers out."""

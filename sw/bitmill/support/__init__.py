"""Plumbing that every package shares: files, caches, checked records and arguments."""

"""The `bitmill` command: parsing and printing only."""

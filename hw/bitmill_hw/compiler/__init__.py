"""From an integer model to the instructions and tables that run it on a design."""

"""The gateware around a core that has no host."""

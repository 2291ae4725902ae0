"""An SDRAM controller, an AXI4 port for it, and a test of the memory."""

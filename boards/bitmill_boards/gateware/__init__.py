"""What surrounds the accelerator on a board: a UART, the link, and the top level."""

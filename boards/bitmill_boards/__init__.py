"""Boards: their descriptions, host links and bitstream builds."""

"""Stand-alone designs in Verilator, with no host: the module alone, or a board from power-up."""

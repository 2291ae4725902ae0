"""The accelerator in simulation, under cocotb and Verilator."""

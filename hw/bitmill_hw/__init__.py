"""The accelerator: its parameters, gateware, compiler, cost model and driver."""

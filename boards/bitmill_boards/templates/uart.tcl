# Builds bitmill.bit. In this folder, run: vivado -mode batch -source vivado.tcl
cd [file dirname [file normalize [info script]]]
file delete bitmill.bit

read_verilog {@verilog}
read_xdc bitmill.xdc
synth_design -top bitmill_top -part @part
opt_design
place_design
phys_opt_design
route_design
@finish

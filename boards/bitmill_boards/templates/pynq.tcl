# Builds the overlay bitmill.bit and bitmill.hwh.
# In this folder, run: vivado -mode batch -source vivado.tcl
cd [file dirname [file normalize [info script]]]
file delete bitmill.bit bitmill.hwh

create_project -force bitmill vivado -part @part
add_files {bitmill_accelerator.v bitmill_overlay.v}
update_compile_order -fileset sources_1
create_bd_design system

# PYNQ's boot image sets up the processor and its memory, so only the fabric's side is given here.
create_bd_cell -type ip -vlnv xilinx.com:ip:processing_system7 ps
apply_bd_automation -rule xilinx.com:bd_rule:processing_system7 \
    -config {make_external "FIXED_IO, DDR"} [get_bd_cells ps]
set_property -dict {
    CONFIG.PCW_CRYSTAL_PERIPHERAL_FREQMHZ @oscillator
    CONFIG.PCW_FPGA0_PERIPHERAL_FREQMHZ @clock
    CONFIG.PCW_USE_M_AXI_GP0 1
    CONFIG.PCW_USE_S_AXI_HP0 1
    CONFIG.PCW_USE_S_AXI_HP2 @external_memory
} [get_bd_cells ps]
# Without a board preset Vivado assumes an I/O PLL of 1,600 MHz. PYNQ's runs at 1,000.
set_property CONFIG.PCW_OVERRIDE_BASIC_CLOCK 1 [get_bd_cells ps]
set_property -dict {
    CONFIG.PCW_IOPLL_CTRL_FBDIV @multiplier
    CONFIG.PCW_FCLK0_PERIPHERAL_DIVISOR0 @first_divider
    CONFIG.PCW_FCLK0_PERIPHERAL_DIVISOR1 @second_divider
} [get_bd_cells ps]

create_bd_cell -type ip -vlnv xilinx.com:ip:axi_dma dma
set_property -dict {
    CONFIG.c_include_sg 0
    CONFIG.c_sg_include_stscntrl_strm 0
    CONFIG.c_sg_length_width 26
    CONFIG.c_m_axi_mm2s_data_width @bus_bits
    CONFIG.c_m_axis_mm2s_tdata_width @bus_bits
    CONFIG.c_m_axi_s2mm_data_width @bus_bits
} [get_bd_cells dma]

create_bd_cell -type module -reference bitmill_overlay core
connect_bd_intf_net [get_bd_intf_pins dma/M_AXIS_MM2S] [get_bd_intf_pins core/s_axis]
connect_bd_intf_net [get_bd_intf_pins core/m_axis] [get_bd_intf_pins dma/S_AXIS_S2MM]

proc attach {master slave pin} {
    apply_bd_automation -rule xilinx.com:bd_rule:axi4 \
        -config [list Master /$master Slave /$slave intc_ip Auto Clk Auto] [get_bd_intf_pins $pin]
}
attach ps/M_AXI_GP0 core/s_axi core/s_axi
attach ps/M_AXI_GP0 dma/S_AXI_LITE dma/S_AXI_LITE
attach dma/M_AXI_MM2S ps/S_AXI_HP0 ps/S_AXI_HP0
attach dma/M_AXI_S2MM ps/S_AXI_HP0 dma/M_AXI_S2MM
if {@external_memory} {
    attach core/m_axi ps/S_AXI_HP2 ps/S_AXI_HP2
}
assign_bd_address
validate_bd_design
save_bd_design

add_files [make_wrapper -top -files [get_files system.bd]]
set_property top system_wrapper [current_fileset]
launch_runs impl_1 -jobs 4
wait_on_run impl_1
open_run impl_1
@finish
file copy [lindex [glob vivado/bitmill.*/sources_1/bd/system/hw_handoff/system.hwh] 0] bitmill.hwh

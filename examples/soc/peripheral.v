// The accelerator in a SoC of your own, on a plain 32-bit processor bus with no DMA.
// Generate the design with `--bus-bits 32`. No other elaborates.
//
//   0x00 to 0x3c  the accelerator's registers
//   0x40          write: a word for the input stream; read: a word of the output stream
//   0x44          read: bit 0 if there is room for input, bit 1 if there is output
//
// The processor holds `valid` until `ready`.
module bitmill_peripheral (
    input wire clk,
    input wire rst,
    input wire valid,
    input wire write,
    input wire [6:0] address,
    input wire [31:0] write_data,
    output reg ready,
    output reg [31:0] read_data,
    output wire irq
);
  wire [31:0] register, output_word;
  wire awready, arready, bvalid, rvalid, input_ready, output_valid;
  reg [31:0] input_word;
  reg input_valid, asked;

  wire [31:0] flags = {30'b0, output_valid, !input_valid};
  wire pending = valid && !ready;
  wire to_registers = pending && !address[6] && !asked;
  wire to_stream = pending && address == 7'h40;

  always @(posedge clk) begin
    ready <= pending && address[6] || bvalid || rvalid;
    asked <= pending && (asked || to_registers && (write ? awready : arready));
    read_data <= !address[6] ? register : to_stream ? output_word : flags;
    if (input_ready) input_valid <= 0;
    if (to_stream && write) {input_valid, input_word} <= {1'b1, write_data};
    if (rst) {ready, asked, input_valid} <= 0;
  end

  bitmill_accelerator #(.BUS_BITS(32)) accelerator (
      .clk(clk), .rst(rst), .interrupt(irq),
      .s_axi_awaddr(address[5:0]), .s_axi_awvalid(to_registers && write), .s_axi_awready(awready),
      .s_axi_wdata(write_data), .s_axi_wstrb(4'hf), .s_axi_wvalid(to_registers && write),
      .s_axi_wready(), .s_axi_bresp(), .s_axi_bvalid(bvalid), .s_axi_bready(1'b1),
      .s_axi_araddr(address[5:0]), .s_axi_arvalid(to_registers && !write), .s_axi_arready(arready),
      .s_axi_rdata(register), .s_axi_rresp(), .s_axi_rvalid(rvalid), .s_axi_rready(1'b1),
      .s_axis_tdata(input_word), .s_axis_tlast(1'b0), .s_axis_tvalid(input_valid),
      .s_axis_tready(input_ready),
      .m_axis_tdata(output_word), .m_axis_tlast(), .m_axis_tvalid(output_valid),
      .m_axis_tready(to_stream && !write)
  );
endmodule

// A RAM with one port to read and one to write. No word is read in the cycle that writes it.
module bitmill_ram #(
    parameter PART_BITS = 1, PARTS = 1, DEPTH = 2, ADDRESS_BITS = 1, STYLE = "block"
) (
    input wire clk,
    input wire [ADDRESS_BITS-1:0] write_address,
    input wire [PARTS*PART_BITS-1:0] write_data,
    input wire [PARTS-1:0] write_enable,
    input wire [ADDRESS_BITS-1:0] read_address,
    output reg [PARTS*PART_BITS-1:0] read_data
);
  (* no_rw_check, ram_style = STYLE *) reg [PARTS*PART_BITS-1:0] words[0:DEPTH-1];
  always @(posedge clk) read_data <= words[read_address];
  genvar part;
  generate
    for (part = 0; part < PARTS; part = part + 1) begin : parts
      always @(posedge clk)
        if (write_enable[part])
          words[write_address][part*PART_BITS+:PART_BITS] <= write_data[part*PART_BITS+:PART_BITS];
    end
  endgenerate
endmodule

// A RAM with a single port. Its output holds while it is not enabled.
module bitmill_single_port_ram #(
    parameter WIDTH = 1, DEPTH = 2, ADDRESS_BITS = 1
) (
    input wire clk,
    input wire enable,
    input wire write,
    input wire [ADDRESS_BITS-1:0] address,
    input wire [WIDTH-1:0] write_data,
    output reg [WIDTH-1:0] read_data
);
  (* no_rw_check *) reg [WIDTH-1:0] words[0:DEPTH-1];
  always @(posedge clk)
    if (enable) begin
      if (write) words[address] <= write_data;
      else read_data <= words[address];
    end
endmodule

// Counts six bits in each column. Synthesis must leave it whole, so that each output is one LUT6.
(* keep_hierarchy *)
module bitmill_counter #(
    parameter COLUMNS = 1
) (
    input wire [COLUMNS-1:0] a, b, c, d, e, f,
    output wire [COLUMNS-1:0] ones, twos, fours
);
  wire [COLUMNS-1:0] left = a ^ b ^ c, left_carry = a & b | c & (a | b);
  wire [COLUMNS-1:0] right = d ^ e ^ f, right_carry = d & e | f & (d | e);
  assign ones = left ^ right;
  assign twos = left_carry ^ right_carry ^ (left & right);
  assign fours = left_carry & right_carry | left & right & (left_carry | right_carry);
endmodule

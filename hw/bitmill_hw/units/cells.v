// A RAM with one port to read and one to write. No word is read in the cycle that writes it.
// Each part of a word has its own enable, and the last part may be narrower than the others.
module bitmill_ram #(
    parameter WIDTH = 1, PART_BITS = 1, PARTS = 1, DEPTH = 2, ADDRESS_BITS = 1, STYLE = "block"
) (
    input wire clk,
    input wire [ADDRESS_BITS-1:0] write_address,
    input wire [WIDTH-1:0] write_data,
    input wire [PARTS-1:0] write_enable,
    input wire [ADDRESS_BITS-1:0] read_address,
    output reg [WIDTH-1:0] read_data
);
  (* no_rw_check, ram_style = STYLE *) reg [WIDTH-1:0] words[0:DEPTH-1];
  always @(posedge clk) read_data <= words[read_address];
  genvar part;
  generate
    for (part = 0; part < PARTS; part = part + 1) begin : parts
      localparam LOW = part * PART_BITS, BITS = part == PARTS - 1 ? WIDTH - LOW : PART_BITS;
      always @(posedge clk)
        if (write_enable[part]) words[write_address][LOW+:BITS] <= write_data[LOW+:BITS];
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

// A register that synthesis must not merge with others that hold the same value.
module bitmill_copy #(
    parameter WIDTH = 1
) (
    input wire clk,
    input wire [WIDTH-1:0] d,
    output reg [WIDTH-1:0] q
);
  (* keep *) always @(posedge clk) q <= d;
endmodule

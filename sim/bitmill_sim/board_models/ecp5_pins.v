// The ECP5's cells at its pins, without their delays.
module DELAYG #(parameter DEL_MODE = "", DEL_VALUE = 0) (input A, output Z);
  assign Z = A;
endmodule

module IDDRX1F (input SCLK, RST, D, output reg Q0, Q1);
  reg rising, falling;
  always @(posedge SCLK) {rising, Q0, Q1} <= {D, rising, falling};
  always @(negedge SCLK) falling <= D;
endmodule

module ODDRX1F (input SCLK, RST, D0, D1, output Q);
  reg high, low;
  always @(posedge SCLK) {high, low} <= {D0, D1};
  assign Q = SCLK ? high : low;
endmodule

module bitmill_pad #(parameter DIR = "BIDIR") (input I, T, output O, inout B);
  assign B = T ? 1'bz : I;
  assign O = B;
endmodule

// Yosys has its own models of the rest, which come with a netlist.
`ifndef NETLIST
module OFS1P3BX (input SCLK, SP, PD, D, output reg Q);
  always @(posedge SCLK) Q <= D;
endmodule

module IFS1P3BX (input SCLK, SP, PD, D, output reg Q);
  always @(posedge SCLK) Q <= D;
endmodule

module BB (input I, T, output O, inout B);
  bitmill_pad pad (.I(I), .T(T), .O(O), .B(B));
endmodule
`endif

// The cells through which a design drives its flash's clock, which has no pin of the top level.
import "DPI-C" function void configuration_clock(input bit level);

module USRMCLK (input USRMCLKI, USRMCLKTS);
  always @(edge USRMCLKI) configuration_clock(USRMCLKI && !USRMCLKTS);
endmodule

// Its first three pulses only switch the clock's source.
module STARTUPE2 (input CLK, GSR, GTS, KEYCLEARB, PACK, USRCCLKO, USRCCLKTS, USRDONEO, USRDONETS);
  int pulses = 0;
  always @(edge USRCCLKO) begin
    if (USRCCLKO && pulses < 4) pulses++;
    configuration_clock(USRCCLKO && !USRCCLKTS && pulses > 3);
  end
endmodule

// The accelerator between bus models that need no Python for each word: a stream source that reads
// a file, a sink that writes one, and AXI4 memory. Each stalls at random, `stall` times in 256.
module harness #(
    parameter int BUS_BITS = 64,
    parameter int MEMORY_WORDS = 1,
    parameter int BURST = 1
) (
    input logic clk,
    input logic rst,
    input logic [7:0] stall,
    input logic [31:0] seed,
    input logic [15:0] memory_latency,
    input logic streaming,  // a rising edge opens the files, and a falling edge closes them
    input logic hurry,  // run BURST cycles for each cycle of clk, up to the interrupt
    output logic [31:0] cycles,
    output logic interrupt,

    input logic [5:0] s_axi_awaddr, s_axi_araddr,
    input logic [31:0] s_axi_wdata,
    input logic s_axi_awvalid, s_axi_wvalid, s_axi_arvalid,
    output logic s_axi_awready, s_axi_wready, s_axi_arready, s_axi_bvalid, s_axi_rvalid,
    output logic [31:0] s_axi_rdata
);
  // An edge from the bench costs more than a cycle of most designs. These edges take no time.
  logic core_clk;
  if (BURST == 1) assign core_clk = clk;
  else begin : burst
    int phase = 0;
    assign core_clk = clk & ~phase[0];
    always @(edge core_clk)
      if (!clk) phase <= 0;
      else if (phase[0] || hurry && !interrupt && phase < 2 * BURST - 2) phase <= phase + 1;
  end
  always_ff @(posedge core_clk) cycles <= rst ? 0 : cycles + 1;

  logic [63:0] noise;
  always_ff @(posedge core_clk)
    noise <= rst ? 64'(seed) : noise * 64'd6364136223846793005 + 64'd1442695040888963407;
  function automatic logic goes(int channel);
    return noise[63 - 7 * channel -: 8] >= stall;
  endfunction

  logic [BUS_BITS-1:0] s_axis_tdata, m_axis_tdata, beat;
  logic s_axis_tvalid, s_axis_tready, m_axis_tvalid, m_axis_tready, open = 0, more;
  int source, sink;
  always @(posedge core_clk) begin
    open <= streaming;
    m_axis_tready <= goes(0);
    if (!open) begin
      s_axis_tvalid <= 0;
      if (streaming) begin
        source = $fopen("input.bin", "rb");
        sink = $fopen("output.bin", "wb");
        more = 1;
      end
    end else if (!streaming) begin
      $fclose(source);
      $fclose(sink);
    end else begin
      if (m_axis_tvalid && m_axis_tready) $fwrite(sink, "%u", m_axis_tdata);
      if (!s_axis_tvalid || s_axis_tready) begin
        s_axis_tvalid <= 0;
        if (goes(1) && more) begin
          more = $fread(beat, source) != 0;
          s_axis_tvalid <= more;
          s_axis_tdata <= {<<8{beat}};
        end
      end
    end
  end

`ifdef EXTERNAL_MEMORY
  typedef struct packed {
    longint due;
    int word;
    int beats;
  } burst_t;
  localparam int BYTES = BUS_BITS / 8, OUTSTANDING = 8;
  logic [BUS_BITS-1:0] memory[MEMORY_WORDS], m_axi_wdata, m_axi_rdata;
  logic [31:0] m_axi_awaddr, m_axi_araddr;
  logic [7:0] m_axi_awlen, m_axi_arlen;
  logic [1:0] m_axi_rresp, m_axi_bresp;
  logic m_axi_awvalid, m_axi_awready, m_axi_wvalid, m_axi_wready, m_axi_bvalid;
  logic m_axi_arvalid, m_axi_arready, m_axi_rvalid, m_axi_rready, m_axi_rlast;
  burst_t reads[$], writes[$], responses[$];
  longint now = 0;
  int read_beat = 0, write_beat = 0;

  function automatic logic [1:0] response(burst_t burst);
    return unsigned'(burst.word + burst.beats) > MEMORY_WORDS ? 2'd3 : 2'd0;
  endfunction

  always @(posedge core_clk) begin
    now++;
    if (m_axi_arvalid && m_axi_arready)
      reads.push_back('{now + memory_latency - 1, m_axi_araddr / BYTES, m_axi_arlen + 1});
    if (!m_axi_rvalid || m_axi_rready) begin
      m_axi_rvalid <= 0;
      if (reads.size() != 0 && reads[0].due <= now && goes(2)) begin
        m_axi_rvalid <= 1;
        m_axi_rresp <= response(reads[0]);
        m_axi_rdata <= memory[reads[0].word + read_beat];
        read_beat++;
        m_axi_rlast <= read_beat == reads[0].beats;
        if (read_beat == reads[0].beats) begin
          read_beat = 0;
          void'(reads.pop_front());
        end
      end
    end
    m_axi_arready <= reads.size() < OUTSTANDING && goes(3);

    if (m_axi_wvalid && m_axi_wready) begin
      if (response(writes[0]) == 0) memory[writes[0].word + write_beat] = m_axi_wdata;
      write_beat++;
      if (write_beat == writes[0].beats) begin
        write_beat = 0;
        responses.push_back('{now + memory_latency - 1, writes[0].word, writes[0].beats});
        void'(writes.pop_front());
      end
    end
    if (m_axi_awvalid && m_axi_awready)
      writes.push_back('{0, m_axi_awaddr / BYTES, m_axi_awlen + 1});
    m_axi_bvalid <= 0;
    if (responses.size() != 0 && responses[0].due <= now && goes(4)) begin
      m_axi_bvalid <= 1;
      m_axi_bresp <= response(responses.pop_front());
    end
    m_axi_awready <= writes.size() < OUTSTANDING && goes(5);
    m_axi_wready <= writes.size() != 0 && goes(6);
    if (rst) begin
      reads.delete();
      writes.delete();
      responses.delete();
      {read_beat, write_beat} = 0;
      {m_axi_rvalid, m_axi_bvalid, m_axi_wready} <= 0;
    end
  end
`endif

  bitmill_accelerator accelerator (
`ifdef EXTERNAL_MEMORY
      .m_axi_awaddr, .m_axi_awlen, .m_axi_awvalid, .m_axi_awready,
      .m_axi_wdata, .m_axi_wvalid, .m_axi_wready, .m_axi_bid(1'b0), .m_axi_bresp, .m_axi_bvalid,
      .m_axi_araddr, .m_axi_arlen, .m_axi_arvalid, .m_axi_arready,
      .m_axi_rid(1'b0), .m_axi_rdata, .m_axi_rresp, .m_axi_rlast, .m_axi_rvalid, .m_axi_rready,
`endif
      .clk(core_clk), .rst, .interrupt,
      .s_axi_awaddr, .s_axi_awvalid, .s_axi_awready,
      .s_axi_wdata, .s_axi_wstrb(4'hf), .s_axi_wvalid, .s_axi_wready,
      .s_axi_bvalid, .s_axi_bready(1'b1), .s_axi_araddr, .s_axi_arvalid, .s_axi_arready,
      .s_axi_rdata, .s_axi_rvalid, .s_axi_rready(1'b1),
      .s_axis_tdata, .s_axis_tlast(1'b0), .s_axis_tvalid, .s_axis_tready,
      .m_axis_tdata, .m_axis_tvalid, .m_axis_tready
  );
endmodule

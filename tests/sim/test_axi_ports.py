"""The accelerator's ports against bus models that are not ours."""

import subprocess
from xml.etree import ElementTree

from bitmill_hw.design import VERILOG_FILE
from bitmill_hw.verilog import TOP, accelerator_verilog
from bitmill_sim.cocotb_build import build, cocotb_environment
from support.axi_bench import DESIGN


def test_the_ports_obey_axi(tmp_path):
    executable = build(TOP, {VERILOG_FILE: accelerator_verilog(DESIGN)})
    environment = cocotb_environment(TOP, "support.axi_bench")
    subprocess.run([executable], cwd=tmp_path, env=environment, check=True, timeout=600)
    cases = list(ElementTree.parse(tmp_path / "results.xml").iter("testcase"))
    assert len(cases) == 7
    assert [x.get("name") for x in cases if x.findall("failure") or x.findall("error")] == []

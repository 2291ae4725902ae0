"""The area model: a sum over a design's units. The benchmarks check it against Yosys."""

from functools import reduce

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.fabric import Area, Logic, Ram, ram_area
from bitmill_hw.frame import Memory
from bitmill_hw.units import reader


def parts(machine: isa.Machine) -> dict[str, Logic]:
    """Return the logic of each unit, tensor memory and engine, without any RAM."""
    design = machine.design
    parts = {name: unit.logic(design) for name, unit in design.units.items()}
    for core in design.cores:
        storage = core.storage(design)
        parts[f"{storage.memory.key}_reader"] = reader.logic(design, storage)
    parts |= {f"{engine.name.lower()}_walker": x.logic() for engine, x in machine.nests.items()}
    return parts | {"control": _control(machine)}


def _control(machine: isa.Machine) -> Logic:
    """Count the registers, the sequencer, the backing store's port and the finisher's feed."""
    design, engines = machine.design, len(machine.cores)
    address = design.program_limit.bit_length()
    # Only an iCE40 pays for the flip-flops that hold instructions.
    held = sum(layout.size for layout in machine.instructions.values()) if design.frugal else 0
    chooses = len(design.cores) > 1 and not design.fabric.gates_in_adders
    sums = design.lanes * design.scaler.bits * len(design.cores) * chooses
    return Logic(
        adders=50 + address * (2 + 6 * design.has_axi_master + 2 * bool(design.backing)),
        choices=design.bus_bits * 2 + 6 * address + 250 + sums + 700 * (engines - 1),
        gates=200 * engines,
        delays=held + 2 * address + 50 + 9 * machine.latency,
    )


def logic(machine: isa.Machine) -> Area:
    """Return the area without the memories."""
    return machine.design.fabric.area(reduce(Logic.plus, parts(machine).values()))


def estimate(design: Design) -> Area:
    machine = isa.machine(design)
    rams = [ram for copies in machine.rams.values() for ram in copies]
    if design.backing and design.backing.kind == "internal" and not design.frugal:
        rams.append(Ram(design.depth(Memory.BACKING), design.bus_bits, design.bus_bits))
    return sum((ram_area(design.fabric, ram) for ram in rams), logic(machine))

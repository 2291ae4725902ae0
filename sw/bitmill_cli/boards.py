"""`bitmill boards`."""

from bitmill_cli.common import (
    JsonOption,
    print_json,
    print_table,
)


def boards(as_json: JsonOption = False) -> None:
    """List the boards that `generate` knows.

    JSON: boards.
    """
    import bitmill_boards
    from bitmill_hw.fabric import FABRICS

    known = bitmill_boards.boards()
    if as_json:
        print_json({"boards": [board.model_dump() for board in known.values()]})
        return
    rows = []
    for board in known.values():
        memory = board.block_rams * FABRICS[board.family].block_bits // 8192 + board.spram_kib
        link = f"{board.baud / 1e6:g} Mbaud" if board.host == "uart" else "AXI"
        tools = "Vivado" if board.family == "xc7" else "open"
        sizes = f"{board.luts:,}", memory, f"{board.clock_mhz:g}"
        rows.append((board.name, board.family, *sizes, link, tools))
    print_table(("board", "family", ">LUTs", ">RAM, KiB", ">MHz", "link", "tools"), rows)
    print("\n`generic` is the core alone. For a board of your own, give --board FILE.toml.")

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
    from bitmill_boards import families, links, memories
    from bitmill_hw.fabric import FABRICS

    known = bitmill_boards.boards()
    if as_json:
        print_json({"boards": [board.model_dump() for board in known.values()]})
        return
    rows = []
    for board in known.values():
        block_kib = board.block_rams * FABRICS[board.family].block_bits // 8192
        tools = "open" if families.of(board).flow(board).place else "Vivado"
        sizes = f"{board.luts:,}", block_kib, memories.of(board), f"{board.clock_mhz:g}"
        rows.append((board.name, board.family, *sizes, links.of(board), tools))
    print_table(("board", "family", ">LUTs", ">RAM, KiB", "memory", ">MHz", "link", "tools"), rows)
    print("\n`generic` is the core alone. For a board of your own, give --board FILE.toml.")

"""The board's end of a link: a wire, the framing and the bridge, joined by streams."""

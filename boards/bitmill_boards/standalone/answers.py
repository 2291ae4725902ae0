"""What a stand-alone design says of a frame, and what the golden model expects it to say."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bitmill import golden
from bitmill.errors import MismatchError
from bitmill.model import Model
from bitmill_boards.standalone.edges import Edges
from bitmill_boards.standalone.gateware.serial import CLASS_MARK

_LINE = re.compile(rb"((?:(?:[0-9a-f]{4}){1,2} )+)(?:%b(\d+))?\r\n" % CLASS_MARK.encode())
_ROUNDING = 2.0**-22
"""Of two scores that float32 has each rounded twice, as a share of their terms."""


@dataclass(frozen=True)
class Answer:
    """The answer for one frame."""

    values: tuple[int, ...]
    """Each distinct output's integers, in raster order."""
    best: int | None
    """The class, if the model is a classifier."""

    @classmethod
    def parse(cls, line: bytes) -> Self:
        """Parse a line from the UART."""
        if not (found := _LINE.fullmatch(line)):
            raise MismatchError(f"the board sent {line[:60]!r}, which is not an answer.")
        words = (bytes.fromhex(word) for word in found[1].decode().split())
        values = tuple(int.from_bytes(word, signed=True) for word in words)
        return cls(values, int(found[2]) if found[2] else None)


class Expectation:
    """Golden's answers for some NHWC pixels."""

    def __init__(self, model: Model, pixels: NDArray[np.uint8]) -> None:
        edges, engine = Edges(model), golden.Engine(model)
        self._output, self._classes = model.outputs[0], edges.format.classes
        self.tensors = engine.compute(engine.quantize(pixels), edges.layers)
        rows = (np.moveaxis(self.tensors[x], 1, -1).reshape(len(pixels), -1) for x in edges.layers)
        self.values = np.hstack(list(rows))

    def problem(self, frame: int, answer: Answer) -> str | None:
        """Say how an answer is wrong. Scores that only float32's rounding tells apart are a tie."""
        expected = self.values[frame]
        if len(answer.values) != len(expected):
            return f"frame {frame} got {len(answer.values)} values, not {len(expected)}."
        if len(wrong := np.flatnonzero(answer.values != expected)):
            return (
                f"frame {frame} differs at value {wrong[0]}: the hardware gave "
                f"{answer.values[wrong[0]]} and golden {expected[wrong[0]]}."
            )
        if not self._classes:
            return None
        scale, bias = (np.resize(x, self._classes) for x in (self._output.scale, self._output.bias))
        products = expected[: self._classes].astype(np.float32) * scale
        scores, slack = products + bias, _ROUNDING * (np.abs(products) + np.abs(bias))
        best, given = int(scores.argmax()), answer.best
        if given is not None and given < self._classes:
            same = products[given] == products[best] and bias[given] == bias[best]
            tied = scores[best] - scores[given] <= slack[best] + slack[given] and not same
            if given == best or tied:
                return None
        return f"frame {frame} is of class {best} for golden, and {given} for the hardware."

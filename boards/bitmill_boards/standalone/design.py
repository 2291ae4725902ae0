"""The folder of a stand-alone design, and the models that it can hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support.arguments import checked
from bitmill_boards import sources
from bitmill_boards.standalone import stored
from bitmill_boards.standalone.edges import Edges, Format
from bitmill_boards.standalone.image import image
from bitmill_boards.standalone.parameters import Pace, Standalone
from bitmill_boards.standalone.stores import FLASH_BYTES, FlashStore
from bitmill_hw.compiler.program import Program
from bitmill_hw.design import Design
from bitmill_hw.folder import compile_for_folder, generate_command, read_verilog
from bitmill_hw.naming import renamed


@dataclass(frozen=True)
class StandaloneDesign:
    """A folder that `generate_standalone` wrote."""

    folder: Path
    design: Design
    standalone: Standalone

    @classmethod
    @checked
    def load(cls, folder: str | Path) -> Self:
        design = Design.load(folder)
        if (standalone := stored.read(folder, design)) is None:
            raise BitmillError(
                f"'{folder}' holds a design that needs a host. Make one that does not with "
                "`bitmill generate --standalone`."
            )
        return cls(Path(folder), design, standalone)

    @property
    def module_path(self) -> Path:
        return self.folder / renamed(sources.MODULE_FILE, self.design.name)

    @property
    def image_path(self) -> Path:
        """The file with the model that it was generated for."""
        return self.folder / renamed(sources.IMAGE_FILE, self.design.name)

    def read_image(self) -> bytes:
        return self._read(self.image_path)

    def read_verilog(self) -> dict[str, bytes]:
        """Return the module and its core, by the names of their files."""
        core = read_verilog(self.design, self.folder)
        return {self.design.verilog_file: core, self.module_path.name: self._read(self.module_path)}

    def compile(self, model: Model) -> Program:
        return compile_for_folder(Edges(model).core_model, self.design, self.folder)

    @checked
    def image_of(self, model: Model) -> bytes:
        """Return the bytes from which the design loads a model: its own, or one with
        other weights.
        """
        edges, held, store = Edges(model), self.standalone.format, self.standalone.store
        if not held.takes(edges.format):
            raise self._refusal(
                f"takes {_described(held)}, and the model {_described(edges.format)}"
            )
        program = self.compile(model)
        if not self.standalone.pace.serves(Pace.of(program)):
            raise self._refusal("gives its input faster than this model's first layers take it")
        contents = image(edges, program, self.standalone)
        if not isinstance(store, FlashStore):
            if contents != self.read_image():
                raise self._refusal("holds another model in its bitstream")
        elif store.address + len(contents) > FLASH_BYTES:
            raise BitmillError(
                f"the model's {len(contents):,} bytes, {store}, would end past the "
                f"{FLASH_BYTES >> 20} MiB that a stand-alone design can read. Give a smaller one."
            )
        return contents

    def _refusal(self, reason: str) -> BitmillError:
        return BitmillError(
            f"design '{self.folder}' {reason}.\n"
            f"Generate a design for the model: {generate_command(self.folder)}"
        )

    def _read(self, path: Path) -> bytes:
        if not path.is_file():
            raise BitmillError(
                f"'{path}' is missing. Make the design again: {generate_command(self.folder)}"
            )
        return path.read_bytes()


def _described(held: Format) -> str:
    height, width, channels = held.shape
    return (
        f"{width}x{height}x{channels} samples as {held.code_bits}-bit codes, for "
        f"{held.values:,} values of {held.value_bits} bits"
    )

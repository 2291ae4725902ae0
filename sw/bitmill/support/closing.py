"""What holds a process, a port or a device, and lets it go at the end of a `with` block."""

from typing import Self


class Closing:
    def close(self) -> None:
        """Release the device, process or threads behind it, if it has any."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""Array fields of records. In JSON each is the name of a tensor stored beside it."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from bitmill.support.record import require


def _reader(dtype: type, dimensions: int) -> PlainValidator:
    def read(value: Any, info: ValidationInfo) -> NDArray[Any]:
        if info.context is not None:
            require(isinstance(value, str) and value in info.context, "its tensor is missing")
            value = info.context.pop(value)  # once each, so a small file is a small model
        given = np.asarray(value)
        require(given.ndim == dimensions and given.size, f"must be a filled {dimensions}-D array")
        require(given.dtype.kind in "biuf", "must hold real numbers")
        require(not np.isnan(given).any(), "holds NaN")
        with np.errstate(invalid="ignore", over="ignore"):
            array: NDArray[Any] = given.astype(dtype, order="C", copy=given.flags.writeable)
        require(
            dtype is np.float32 or np.array_equal(array, given), f"must fit in {array.dtype.name}"
        )
        array.flags.writeable = False
        return array

    return PlainValidator(read)


def _write(array: NDArray[Any], info: SerializationInfo) -> str:
    tensors: Any = info.context
    name = str(len(tensors))
    tensors[name] = array
    return name


_WRITER = PlainSerializer(_write, when_used="json")

BoolVector = Annotated[NDArray[np.bool_], _reader(np.bool_, 1), _WRITER]
Uint8Vector = Annotated[NDArray[np.uint8], _reader(np.uint8, 1), _WRITER]
Int16Vector = Annotated[NDArray[np.int16], _reader(np.int16, 1), _WRITER]
Int32Vector = Annotated[NDArray[np.int32], _reader(np.int32, 1), _WRITER]
FloatVector = Annotated[NDArray[np.float32], _reader(np.float32, 1), _WRITER]
Int8Matrix = Annotated[NDArray[np.int8], _reader(np.int8, 2), _WRITER]
Int32Matrix = Annotated[NDArray[np.int32], _reader(np.int32, 2), _WRITER]
FloatMatrix = Annotated[NDArray[np.float32], _reader(np.float32, 2), _WRITER]
BitPlanes = Annotated[NDArray[np.uint8], _reader(np.uint8, 3), _WRITER]

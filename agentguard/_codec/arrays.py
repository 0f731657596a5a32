"""numpy arrays and scalars. This module is imported only once one is met."""

from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from agentguard._codec.forms import Unsupported


def split(value: Any, *, keep_layout: bool) -> tuple[Any, ...]:
    array = np.asarray(value)
    fortran = keep_layout and array.flags.f_contiguous and not array.flags.c_contiguous
    flat = array.ravel("F" if fortran else "C")
    parts = (
        _describe(array.dtype),
        list(array.shape),
        fortran,
        flat.tolist() if flat.dtype.hasobject else flat.tobytes(),
    )
    if isinstance(value, np.generic):
        back = build(*parts)[()]
        # numpy drops the NULs that end a string.
        if type(back) is not type(value) or (array.dtype.kind in "SU" and back != value):
            raise Unsupported("numpy cannot rebuild it exactly; convert it with item()")
    return parts


def build(description: Any, shape: list[int], fortran: bool, content: Any) -> Any:
    dtype = descr_to_dtype(description)
    flat = np.fromiter(content, dtype, len(content)) if dtype.hasobject else np.frombuffer(content, dtype).copy()
    return flat.reshape(shape, order="F" if fortran else "C")


def _describe(dtype: Any) -> Any:
    if dtype.kind == "T" and dtype == np.dtypes.StringDType():
        return "T"
    if dtype.char in "qQ" and dtype.isnative:  # Equal to int64, and yet a type of its own.
        return dtype.char
    if dtype.kind in "biufcmMOSUV" and dtype.itemsize and not dtype.metadata and dtype.isbuiltin != 2:
        description = dtype_to_descr(dtype)
        if descr_to_dtype(description) == dtype and not (dtype.names and dtype.hasobject):
            return description
    raise Unsupported(f"its dtype {dtype} cannot be stored exactly; convert it with astype() or tolist()")

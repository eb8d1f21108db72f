"""A family for each library type of each table."""

from tuner.ops.gemm.native.family import NativeFamily
from tuner.ops.gemm.native.hipblaslt import Hipblaslt
from tuner.ops.gemm.native.libraries import HIPBLASLT, LIBRARIES
from tuner.tables.format import TableFormat

_FAMILIES: dict[str, type[NativeFamily]] = {
    library.family_name: Hipblaslt
    if library is HIPBLASLT
    else type(library.family_name, (NativeFamily,), {"library": library, "__module__": __name__})
    for library in LIBRARIES
}
globals().update(_FAMILIES)  # pickle sends a class to a worker by its name in its module


def native_families(table: TableFormat) -> tuple[type[NativeFamily], ...]:
    return tuple(family for family in _FAMILIES.values() if family.table is table)

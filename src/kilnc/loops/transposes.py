"""Turn the strided loads of a square tile into whole vectors and register shuffles.

unrolled for r < 8:                     unrolled for c < 8:
  vector for c < 8:                       vector for r < 8:  square[8*c + r] = x[100*c + r]
    y[8*r + c] = x[100*c + r]           transpose square
                                        unrolled for r < 8:
                                          vector for c < 8:  y[8*r + c] = square[8*r + c]
"""

from __future__ import annotations

from dataclasses import replace

from kilnc import dims, te
from kilnc.dims import Variable
from kilnc.loops import ir
from kilnc.loops.ir import Block, Buffer, For, Kind, Scope, Statement, Store


def shuffle_transposes(block: Block, lanes: int) -> Block:
    def each(statement: Statement) -> Statement:
        match statement:
            case For(row, rows, Kind.UNROLLED, (For(column, columns, Kind.VECTOR, (Store(),)),)):
                if rows == row.extent == columns == column.extent == lanes:
                    return _through_registers(statement, lanes)
        return ir.map_bodies(statement, lambda body: shuffle_transposes(body, lanes))

    return tuple(map(each, block))


def _through_registers(rows: For, lanes: int) -> Statement:
    (columns,) = rows.body
    assert isinstance(columns, For)
    (store,) = columns.body
    assert isinstance(store, Store)
    row, column = rows.variable, columns.variable
    load = next((load for load in store.value.loads if _is_transposed(load, row, column)), None)
    if load is None or any(isinstance(node, te.Guard) for node in te.walk(store.value)):
        return rows
    square = Buffer("square", (lanes * lanes,), load.dtype, Scope.REGISTER)
    fill = Store(square, column.dim * lanes + row.dim, load)
    value = te.replace_loads(
        store.value,
        lambda source, indices: (
            square[row.dim * lanes + column.dim]
            if (source, indices) == (load.source, load.indices)
            else None
        ),
    )
    rest = replace(rows, body=(replace(columns, body=(replace(store, value=value),)),))
    return ir.Allocate(
        square,
        (
            For(column, lanes, Kind.UNROLLED, (For(row, lanes, Kind.VECTOR, (fill,)),)),
            ir.Transpose(square, lanes),
            _through_registers(rest, lanes),
        ),
    )


def _is_transposed(load: te.Load, row: Variable, column: Variable) -> bool:
    (offset,) = load.indices
    run = load.dtype.bytes // load.source.dtype.bytes  # More than one for a word.
    return dims.stride(offset, row) == run and dims.stride(offset, column) not in (0, run)

"""The one sketch for contractions: GEMM, and convolutions of every kind.

    parallel for batch, row block, column block:    # blocking.py
      for panel, row tile:                          # packing.py; in either order
        for reduction:                              # microkernel.py
          unrolled for row:  vector for column:  sums += rows[row, k] * panel[k, column]
        for row:  vector for column:  result = epilogue(sums)

Read `gemm.py`, which names the operands and the axes, then `loop_nest.py`, which takes the steps.
`decoding.py` has what differs for weights that stay narrow.
"""

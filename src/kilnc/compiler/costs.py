"""The constants of the analytic cost model. Those that describe hardware are in `Target`.

They decide how fast a kernel is, never whether it is right. Each comment gives the unit, then the
origin:

    fitted    chosen while timing kernels and the benchmark suite on x86 servers
    counted   follows from counting instructions or bytes
    limit     bounds the size of the code, and so the compile time
    guess     never measured: the CUDA target has not run on hardware

An *operation* is one scalar operation, as `te.cost` counts them.
"""

import math


def makespan(tasks: int, each: float, threads: int) -> float:
    """When the last thread finishes, allowing for one that falls half a task behind."""
    return each * (math.ceil(tasks / threads) + (threads > 1) / 2)


# Typical values of dynamic dimensions, by role. Others are a batch of 1, or a length of 128.
TYPICAL_IMAGE_SIDE = 320  # Pixels. Between a classifier's and a detector's. Fitted.
TYPICAL_SAMPLES = 1 << 14  # Of a waveform: a second of speech. Counted.

# Parallel loops
MIN_PARALLEL_WORK = 1 << 15  # Operations that cost as much as waking the thread pool. Fitted.
THREAD_WORK = MIN_PARALLEL_WORK // 2  # Operations for each thread that a loop wakes. Counted.
TASK_WORK = 1 << 12  # Operations in one task of an elementwise kernel. Fitted.
TASK_CYCLES = 60  # Cycles to take a task from the pool. Fitted.
TASK_OVERHEAD = 256  # The same in operations, for stages that share a tile. Fitted.
MANY_ROWS = 128  # Rows to plan for where their number is dynamic. Fitted.

# Elementwise kernels and reductions
CHEAP_TO_REPEAT = 3  # Operations that cost no more than a store and a load. Counted.
DEINTERLEAVE_COST = 2  # Extra vector loads for an access with a short stride. Counted.
GATHER_COST = 2  # Vector loads that each lane of a gather is worth. Fitted.
SCALAR_TERM_COST = 4  # Vector loads that one term of a scalar reduction is worth. Fitted.
HORIZONTAL_REDUCTION_COST = 8  # Vector operations to combine a register's lanes. Counted.
LANE_SUM_STEPS = 16  # Multiply-adds that take as long as summing and storing a vector. Counted.
MAX_FEW_COLUMN_ROWS = 8  # Each has an address of its own, and registers for those run out. Limit.
LOOP_OVERHEAD = 2  # Instructions per iteration. Counted.
REDUCTION_LOOP_OVERHEAD = 6  # The same, with the accumulator's latency. Counted.
REGISTER_PRESSURE_BODY = 64  # Operations at which each register adds one unit of cost. Fitted.
REMAINDER_COST = 0.25  # Instructions per vector, for a masked remainder. Fitted.
SHORT_ROW = 4  # Elements in a row that is better left to scalar loads. Fitted.
LONG_ROW = 1024  # Elements in a row that streams from memory. Fitted.
TASK_ROW = 1 << 13  # Elements in a row that makes a good task by itself. Counted.
ROWS_STREAMED_TOGETHER = 4  # Long rows that keep memory busy. Fitted.
MIN_STRIP_BYTES = 512  # Of a row, above which a column reduction goes by strips. Fitted.
MAX_STRIP_PAGES = 4  # Of accumulators in a strip, which must stay in the L1 cache. Counted.
DYNAMIC_STRIP = 1024  # Columns in a strip, where their number is dynamic. Fitted.
STRIP_START = 512  # Columns that the cache misses at the start of each row are worth. Fitted.
STRIP_VECTORS = 4  # Accumulator registers in a strip's tile. Fitted.

# Split reductions. These set the order of additions, so none may depend on the number of threads.
REDUCTION_PARTS = 64  # Partial results. Enough for the threads of a large server.
MIN_SPLIT_TERMS = 1 << 12  # Terms of each result. Fitted.
MIN_SPLIT_WORK = 1 << 18  # Terms of all results. Fitted.
MAX_SPLIT_RESULTS = 1 << 10  # More results keep the threads busy by themselves. Fitted.
MIN_PART_ELEMENTS = 1 << 10  # Of memory that one part spans. Fitted.

# Transposes
MIN_TRANSPOSE_LANES = 4  # Lanes for which a vector load beats a gather. Fitted.
MAX_DIRECT_TRANSPOSE_BODY = 12  # Operations that may be repeated for each row of a square. Limit.
TRANSPOSE_BLOCK_BYTES = (1 << 12, 1 << 13, 1 << 14)  # Best first. Fitted.
LONG_RUN_LINES = 16  # Cache lines of consecutive stores that fill write buffers whole. Fitted.

# The microkernel
FMA_SLACK = 1.15  # Times the FMA latency, without which the ports cannot be kept full. Fitted.
LOADS_PER_STALL = 20  # Loads that lose a cycle by competing, though the ports keep up. Fitted.
TILE_OVERHEAD_CYCLES = 8  # To clear and store a register tile. Fitted.
PANEL_MISS_CYCLES = 0.3  # Per vector loaded, when the panel fills the L2 cache. Fitted.
MAX_PANEL_VECTORS = 4  # A wider panel must stream faster than the L2 cache reliably can. Fitted.
MIN_PAIRED_ROWS = 16  # For `bfmmla` on two activations. With fewer, neither is packed.
MIN_MATRIX_ROWS = 4  # With fewer, loading the panel into AMX tiles is most of the work. Counted.
DYNAMIC_ROWS = 840  # Rows assumed where dynamic: a multiple of 1 to 8 favours no tile. Counted.
DIVISION_CYCLES = 3  # To find where a row starts, if rows are not evenly spaced. Counted.
SPILL_FACTOR = 1.3  # Times the cycles, if a depthwise tile's inputs overflow the registers. Fitted.
UNSHARED_LOADS_FACTOR = 2  # Times the cycles, if a depthwise tile's rows share no loads. Fitted.
RESTREAMED_PER_CYCLE = 16  # Words of a panel that is read again from the L2 cache. Fitted.
MAX_UNROLLED_WINDOW = 7  # Taps of a convolution's row. Limit.
MAX_UNROLLED_FMAS = 64  # In the inner loop, or half as many again in a deep reduction. Limit.
DEEP_REDUCTION = 256  # Steps, over which the longer body is worth compiling. Fitted.
MIN_DECODED_TILES = 4  # Row tiles, from which on a panel is decoded once for all. Fitted.
MAX_UNROLLED_EPILOGUE = 12  # Operations that may be repeated for each row of a tile. Limit.

# Cache blocking
LEVEL2_SHARE = 0.6  # Of the L2 cache, that a block's operands can count on. Fitted.
UNPREFETCHED_FACTOR = 3  # Times the cost of weights that no software prefetch covers. Fitted.
STRIP_STORE_BYTES = 4.0  # Of traffic per result of a depthwise kernel, in narrow strips. Fitted.
MIN_COPIED_COLUMNS = 64  # That make up for copying an awkward row operand. Counted.
MAX_SHALLOW_DEPTH = 8  # Terms of a product that is bound by its stores. Counted.
MAX_UNPACKED_DEPTH = 4  # Rows of an operand that stay in cache at any pitch. Counted.
PANEL_PACKING_ROWS = 8  # Rows of work that packing a panel is worth. Fitted.
CHUNK_PACKING_ROWS = 12  # The same for all operands of stages that share a tile. Fitted.
SHARED_GEMM_ROWS = (12, 24, 48)  # Rows in a shared tile: multiples of most register tiles. Counted.
KEY_BLOCKS = (192, 96, 128, 256, 384)  # For online softmax. The first two are usual. Fitted.
CONTEXT_PART = 128  # Keys in one task of a token's attention. Sets the order of additions. Fitted.
MAX_DECODING_ROWS = 16  # Query heads that share keys, times tokens. Counted.
MAX_UNBLOCKED_KEYS = 256  # Fewer make too few blocks to skip any. Counted.
DEEP_PANEL_SHARE = 0.75  # Of the L2 cache. A GEMM whose panel is larger goes by blocks. Fitted.
DEPTH_BLOCKS = (1024, 512, 256, 2048)  # Words of such a GEMM's sum, best first. Fitted.
SHARED_REDUCTION_ROWS = (1, 2, 4)  # Rows that overlap the latency of their reductions. Fitted.

# Graph rewrites
WINOGRAD_BANDWIDTH_SHARE = 2 / 3  # Of a core's, at which a product streams its weights. Fitted.
WINOGRAD_TRANSFORM_CYCLES = 5  # Per 8-lane vector at each point, in or out. Fitted.
WINOGRAD_MIN_CHANNELS = 24  # With fewer, scalar work in the transforms outweighs the gain. Fitted.
WINOGRAD_MIN_SHARE = 0.01  # Of a graph's operations, to be worth three kernels for one. Fitted.
WINOGRAD_STRIP_TRAFFIC = 3  # Most weights read for each element that a strip caches. Fitted.
STRIP_TILES, USUAL_STRIP_TILES = (12, 18, 24, 30, 36, 48), 24  # Whole register tiles. Fitted.
WINOGRAD_MIN_GAIN = 1.15  # Speed-up that is worth its rounding error and larger weights. Fitted.
GATED_PIXELS_PER_FILTER = 4  # From which on a gate is better applied to the weights. Counted.
MAX_INLINED_MASK = 6  # Operations on each score, to spare storing a mask. Fitted.
MIN_BFLOAT16_DEPTH = 16  # Terms of a sum that is worth rounding its operands. Fitted.
MIN_CHANNELS_LAST = 8  # Channels. With fewer, reading planes costs less than a transpose. Fitted.
SEPARATE_POOLING = 2  # Times as many taps as one axis after another would take. Fitted.
MAX_PADDED_GROWTH = 2  # Of the padded copy that a pool on planes reads. Limit.
MIN_PLANE_WIDTH = 64  # For a lone depthwise convolution of many channels to run on planes. Fitted.
MIN_PLANE_PIXELS = 1024  # For a lone pointwise convolution to run on planes. Fitted.
MAX_MERGED_PROJECTIONS = 4  # The kernel that packs their weights has a branch for each. Limit.
BRIEF_PRODUCT = 1 << 21  # Multiply-adds for each thread, of which a launch is 1%. Counted.
SMALL_CONCAT = 1024  # Elements, up to which one kernel beats writing into views. Fitted.
CONFLICTING_PITCH = 512  # Bytes. Rows at multiples of this fall into few cache sets. Counted.
MAX_FUSED_STAGES = 48  # In one kernel, whose passes recurse once for each. Limit.
MAX_FUSED_ROW = 1 << 16  # Elements. The stages of longer rows would not stay in cache. Counted.

# Compile time
MIN_SHARED_OFFSETS = 5  # Calls that differ only in offsets. Fewer each get constant ones. Limit.
MAX_PLAINLY_PACKED = 1 << 18  # Elements, which scalar loops pack in about a millisecond. Counted.
COLD_SHARE = 0.05  # Of a graph's estimated time, that may go to compact kernels. Fitted.
COMPACT_TILE_ROWS = (4, 2)  # For static rows, and dynamic ones, which need remainders too. Fitted.

# GPUs. All are guesses.
GPU_THREADS = 128  # In a block.
GPU_MIN_WIDE_RESULTS = 1 << 15  # Results. Fewer are better spread over more threads.
GPU_SATURATING_THREADS = 1 << 13  # Threads that keep a device busy.
GPU_MAX_UNROLLED_TERMS = 27  # Of a thread's own reduction: a 3 x 3 x 3 window.
GPU_TRANSPOSE_SQUARE = 32  # Elements along a side.
GPU_MIN_TRANSPOSE_SIDE = 8  # Elements.
GPU_MIN_GEMM_SIDE = 4  # Rows, columns and terms.
GPU_MIN_TENSOR_CORE_DEPTH = 16  # Terms. Keeps rotary embeddings' angles out of TF32.
GPU_SHORT_EPILOGUE = 4  # Operations that leave registers for twice the accumulators.
GPU_MAX_ACCUMULATORS = 64  # Words per thread. With more, a long epilogue spills.
GPU_OTHER_REGISTERS = 64  # Per thread, beside its accumulators.
GPU_STEP_CYCLES = 60  # For a barrier, and the addresses of the next copies.
GPU_STORE_CYCLES = 8  # For the epilogue of each accumulator.
GPU_EXPOSED_SHARE = 0.25  # Of the shorter of arithmetic and shared loads, that is not hidden.
GPU_STAGING_BYTES = 32 << 10  # Of shared memory, kept for a GEMM's operands in a shared tile.
GPU_KEY_BLOCK = 64  # For online softmax. Every tile of terms divides it.
GPU_MAX_UNBLOCKED_KEYS = 128  # Whole rows of up to this leave room for 32 queries.
GPU_SMALL_WORK = 1 << 15  # Terms that one block may take alone.

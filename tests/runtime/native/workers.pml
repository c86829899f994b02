/* Sleeping and waking in `compiler/codegen/thread_pool/workers.py`, for Spin: `make check-pool`.
 *
 * Two callers post work to a worker, three times each. Spin checks that no worker is left asleep
 * while the range that it watches has work, and that no thread is left waiting for a mutex.
 */

#define WORKERS 1 /* They share nothing, so one stands for all. */

bit work[2 * WORKERS]; /* Each caller's range for each worker. */
bit watched[WORKERS];
bit asleep[WORKERS];
bit locked[WORKERS];
bit waiting[WORKERS]; /* On the condition variable. */

#define HAS_WORK(worker) work[2 * worker + watched[worker]]
#define LOCK(worker) atomic { !locked[worker] -> locked[worker] = 1 }

proctype Caller(bit slot) {
    byte post, worker;
    for (post : 0 .. 3 * WORKERS - 1) {
        worker = post % WORKERS;
        work[2 * worker + slot] = 1;
        watched[worker] = slot;
        if
        :: asleep[worker] -> LOCK(worker); asleep[worker] = 0; waiting[worker] = 0; locked[worker] = 0
        :: else
        fi
    }
}

proctype Worker(byte me) {
    bit slot;
    do
    :: atomic { HAS_WORK(me) -> work[2 * me + watched[me]] = 0 }
    :: LOCK(me);
       asleep[me] = 1;
       slot = watched[me];
       if
       :: work[2 * me + slot]
       :: else ->
          atomic { waiting[me] = 1; locked[me] = 0; slot = 0 }
end:      !waiting[me];
          LOCK(me)
       fi;
       atomic { asleep[me] = 0; slot = 0 }
       locked[me] = 0
    od
}

init {
    byte worker;
    atomic { run Caller(0); run Caller(1); run Worker(0) }
    timeout; /* Nothing else can happen. */
    for (worker : 0 .. WORKERS - 1) { assert(!HAS_WORK(worker)) }
}

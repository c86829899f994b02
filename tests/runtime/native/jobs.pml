/* The protocol of `compiler/codegen/thread_pool/jobs.py`, for Spin: `make check-pool`.
 *
 * Two callers run jobs on three workers. A job may get any team, since `calls.py` promises nothing
 * about shares, and so two jobs may claim one worker. A thread may come to any range of a team that
 * it is in, which covers every order of stealing, and every stale wake-up. Spin checks that
 *   - each task runs exactly once, and while its job is in progress;
 *   - no two threads use one member's scratch memory at once;
 *   - every job ends, and its caller never waits for an idle worker.
 * Memory is sequentially consistent here. The code orders the same accesses with atomics.
 */

#define MEMBERS 4
#define FAN_OUT 2 /* Less than the pool's, so that a team of four has two levels. */
#ifndef JOBS
#define JOBS 2 /* Of the first caller. The second has one. */
#endif
#ifndef EXTRA
#define EXTRA 1 /* The first caller's tasks, beyond one for each member. */
#endif
#ifndef SECOND
#define SECOND 2 /* The second caller's largest team. */
#endif

typedef Range { byte team; bit closed; byte next; byte end }; /* One word. */

#define BASE(team) (team / 8)
#define SIZE(team) (team % 8)
#define AT(index) (slot * MEMBERS + (index))
#define HAS_TASKS(at) (range[at].closed || range[at].next < range[at].end)
#define BOUND(index) ((units[slot] * (index) + SIZE(team) - 1) / SIZE(team))
#define IS_IDLE (!child && !done && !owes)

Range range[2 * MEMBERS];
byte unfinished[2 * MEMBERS];
byte units[2]; /* The job. Zero between jobs. */

/* Only for the checks. */
byte ran[2], busy[2];
bit in_use[2 * MEMBERS];

/* A thread is opening `victim` while `child` is set, has `done` of its tasks to count down, or `owes`
 * it the end of a child. A load and its compare-and-swap are one step, since one that fails changes
 * nothing. What is not in use is zeroed, to spare states. */
#define THREAD byte team, me, victim, child, done; bit owes

inline become_idle() { busy[slot]--; team = 0; me = 0; victim = 0; slot = (number -> 0 : slot) }

inline open_range() {
    assert(units[slot] > 0 && unfinished[AT(victim)] == 0);
    child = victim * FAN_OUT + 1; me = 0;
    unfinished[AT(victim)] = BOUND(victim + 1) - BOUND(victim) +
        (child < SIZE(team)) + (child + 1 < SIZE(team))
}

inline claim() {
    if
    :: victim == me -> child = range[AT(victim)].next; range[AT(victim)].next++
    :: else -> range[AT(victim)].end--; child = range[AT(victim)].end
    fi;
    if
    :: !HAS_TASKS(AT(victim)) ->
       range[AT(victim)].team = 0; range[AT(victim)].next = 0; range[AT(victim)].end = 0
    :: else
    fi;
    assert(child < units[slot] && !(ran[slot] >> child & 1) && (done || !in_use[AT(me)]));
    ran[slot] = ran[slot] | 1 << child; in_use[AT(me)] = 1; done++; child = 0
}

inline come_to(at) {
    slot = at / MEMBERS; victim = at % MEMBERS; team = range[at].team;
    me = (number -> number - BASE(team) : 0); busy[slot]++;
    if
    :: range[at].closed -> range[at].closed = 0; range[at].team = 0; open_range()
    :: else -> claim()
    fi
}

inline count_down(count) {
    assert(unfinished[AT(victim)] >= count);
    unfinished[AT(victim)] = unfinished[AT(victim)] - count;
    done = 0; team = 0; me = 0; owes = (unfinished[AT(victim)] == 0 && victim > 0);
    if :: owes -> victim = (victim - 1) / FAN_OUT :: else -> become_idle() fi
}

/* A caller, whose number is 0, works on its own slot. */
#define MAY_JOIN(at) (number -> \
    BASE(range[at].team) < number && number < BASE(range[at].team) + SIZE(range[at].team) : \
    at / MEMBERS == slot)
#define JOIN(at) :: atomic { IS_IDLE && HAS_TASKS(at) && MAY_JOIN(at) -> come_to(at) }
#define HAS_CHILD (child < SIZE(team) && child <= (victim + 1) * FAN_OUT)
#define STEPS \
    JOIN(0) JOIN(1) JOIN(2) JOIN(3) JOIN(4) JOIN(5) JOIN(6) JOIN(7) \
    :: atomic { child && HAS_CHILD -> \
           range[AT(child)].team = team; range[AT(child)].closed = 1; child++ } \
    :: atomic { child && !HAS_CHILD -> \
           range[AT(victim)].team = team; range[AT(victim)].next = BOUND(victim); \
           range[AT(victim)].end = BOUND(victim + 1); child = 0; become_idle() } \
    :: atomic { done && HAS_TASKS(AT(victim)) -> assert(range[AT(victim)].team == team); claim() } \
    :: atomic { done && !HAS_TASKS(AT(victim)) -> in_use[AT(me)] = 0; count_down(done) } \
    :: atomic { owes -> count_down(1) }

#define NO_TASKS !(HAS_TASKS(AT(0)) || HAS_TASKS(AT(1)) || HAS_TASKS(AT(2)) || HAS_TASKS(AT(3)))

proctype Caller(byte slot; byte jobs; byte number) {
    THREAD;
    do
    STEPS
    :: atomic { !units[slot] && jobs ->
           jobs--; select(me : 0 .. MEMBERS - 2); select(child : 2 .. MEMBERS - me);
           team = me * 8 + (slot == 1 && child > SECOND -> SECOND : child);
           units[slot] = SIZE(team) + EXTRA * (slot == 0); busy[slot]++; open_range() }
    :: atomic { units[slot] && IS_IDLE && unfinished[AT(0)] == 0 ->
           assert(ran[slot] == (1 << units[slot]) - 1 && !busy[slot] && NO_TASKS);
           ran[slot] = 0; units[slot] = 0 }
    :: atomic { units[slot] && !busy[slot] && NO_TASKS && unfinished[AT(0)] -> assert(false) }
    :: !units[slot] && !jobs -> break
    od
}

proctype Worker(byte number) {
    THREAD;
    byte slot;
end:
    do
    STEPS
    od
}

init {
    atomic {
        run Caller(0, JOBS, 0); run Caller(1, 1, 0); run Worker(1); run Worker(2); run Worker(3)
    }
}

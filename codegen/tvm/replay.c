/* Replays a launch plan on a team of threads: the one native call of a round.
 *
 * Every thread walks the whole plan, and they meet after each launch. TVM's own pool would wake its
 * threads for each kernel, and would tie the artifact to TVM's runtime.
 *
 * A thread that is descheduled holds up the rest, so the plan is walked in slices of time, between which
 * the team may shrink or grow. No kernel's bits depend on the number of threads.
 */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* glibc 2.32 and 2.34 gave these new versions, which would keep the artifact from loading on older systems. */
#if defined(__GLIBC__) && defined(__x86_64__)
__asm__(".symver pthread_create, pthread_create@GLIBC_2.2.5");
__asm__(".symver pthread_join, pthread_join@GLIBC_2.2.5");
__asm__(".symver pthread_sigmask, pthread_sigmask@GLIBC_2.2.5");
__asm__(".symver sem_init, sem_init@GLIBC_2.2.5");
__asm__(".symver sem_post, sem_post@GLIBC_2.2.5");
__asm__(".symver sem_trywait, sem_trywait@GLIBC_2.2.5");
__asm__(".symver sem_wait, sem_wait@GLIBC_2.2.5");
#endif

enum { LINE = 64, SPINS_BEFORE_YIELD = 256, BARRIER_RADIX = 8 };
static const double SECONDS_BEFORE_SLEEP = 0.002; /* longer than the host takes between rounds */
static const double SLICE_SECONDS = 0.03;         /* several of the scheduler's turns */
static const double FIRST_PAUSE = 0.05, LONGEST_PAUSE = 1.6; /* before a team that shrank tries to grow */

struct team;

/* Kernels read the first four words. */
struct worker {
    _Alignas(LINE) int64_t thread;
    int64_t threads;
    char *private_scratch, *shared_scratch;
    struct team *team;
    pthread_t handle;
    uint64_t steps; /* through barriers, which every thread of a call counts alike */
    double ran;     /* CPU seconds in this slice */
    _Alignas(LINE) _Atomic uint64_t announced; /* `steps`, for others to wait on. It never falls. */
    _Alignas(LINE) sem_t called;
    _Alignas(LINE) _Atomic uint64_t items; /* those still to do: the first, and the end in the high half */
};

struct launch {
    int32_t (*kernel)(const int64_t *operands, struct worker *);
    const int64_t *operands;
    const int32_t *gate; /* a row count: the launch is skipped while it is 0 */
    int64_t drafting;
};

struct team {
    /* What a call tells the threads. A NULL `next` ends them. */
    _Alignas(LINE) const struct launch *next, *end;
    _Atomic(const struct launch *) last; /* of this slice, once thread 0 has chosen it */
    uint64_t steps_before;
    int64_t size, private_bytes;
    char *scratch;
    /* Thread 0's own. */
    _Alignas(LINE) int64_t started;
    double slice_seconds, slice_end, pause, pause_end, drafting_began;
    struct worker workers[];
};

static double seconds_of(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double now(void) { return seconds_of(CLOCK_MONOTONIC); }

/* Yielding lets a team that has more threads than cores make progress. */
static void wait_a_little(unsigned spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#ifdef __x86_64__
    else _mm_pause();
#elif defined(__aarch64__)
    else __asm__ volatile("isb"); /* `yield` does nothing on most cores */
#endif
}

/* Every thread rounds to the nearest, and has no slow subnormals. Setting a mode returns the one before. */
#ifdef __x86_64__
enum { KERNELS_MODE = 0x9FC0 };
static uint64_t set_float_mode(uint64_t mode) {
    uint64_t before = _mm_getcsr();
    _mm_setcsr(mode);
    return before;
}
#elif defined(__aarch64__)
enum { KERNELS_MODE = 1 << 24 };
static uint64_t set_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr; msr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#else
enum { KERNELS_MODE };
static uint64_t set_float_mode(uint64_t mode) { return mode; }
#endif

static struct worker *neighbour(struct worker *self, int64_t distance) {
    return self + (self->thread + distance < self->threads ? distance : distance - self->threads);
}

/* A dissemination barrier (Hensgen, Finkel and Manber): with each step, a thread has heard of 8 times as
 * many. One shared counter would pass its cache line from core to core, once for every thread. */
int32_t specc_barrier(struct worker *self) {
    for (int64_t heard = 1; heard < self->threads; heard *= BARRIER_RADIX) {
        uint64_t step = ++self->steps;
        atomic_store_explicit(&self->announced, step, memory_order_release);
        unsigned spins = 0;
        for (int64_t i = 1; i < BARRIER_RADIX && i * heard < self->threads; i++)
            while (atomic_load_explicit(&neighbour(self, i * heard)->announced, memory_order_acquire) < step)
                wait_a_little(spins++);
    }
    return 0;
}

/* Each thread claims a run of items, which `specc_take` gives out. All are gone by the next barrier. */
int32_t specc_claim(struct worker *self, int64_t first, int64_t end) {
    atomic_store_explicit(&self->items, first | end << 32, memory_order_relaxed);
    return 0;
}

/* The thread's next item, or -1. One that runs out takes over the far half of a slower thread's run.
 * It looks only 1, 2, 4... threads away, since each look is a cache miss at the end of every launch. */
int32_t specc_take(struct worker *self) {
    for (int64_t distance = 0; distance < self->threads; distance = distance ? 2 * distance : 1) {
        struct worker *owner = neighbour(self, distance);
        uint64_t items = atomic_load_explicit(&owner->items, memory_order_relaxed), first, end;
        while ((first = (uint32_t)items) < (end = items >> 32)) {
            uint64_t middle = (first + end) / 2;
            if (owner == self) {
                if (atomic_compare_exchange_weak(&owner->items, &items, items + 1)) return first;
            } else if (atomic_compare_exchange_weak(&owner->items, &items, first | middle << 32)) {
                specc_claim(self, middle + 1, end);
                return middle;
            }
        }
    }
    return -1;
}

/* To the end of the round or of the slice. Returns the launch that comes next. */
static const struct launch *walk(struct worker *self) {
    struct team *team = self->team;
    const struct launch *launch = team->next, *end = team->end;
    double began = seconds_of(CLOCK_THREAD_CPUTIME_ID);
    self->threads = team->size;
    self->shared_scratch = team->scratch + team->size * team->private_bytes;
    self->steps = team->steps_before;
    uint64_t callers_mode = set_float_mode(KERNELS_MODE);
    for (; launch < end; launch++) {
        if (!self->thread && launch->drafting && !team->drafting_began) team->drafting_began = now();
        if (!*launch->gate) continue;
        launch->kernel(launch->operands, self);
        if (!self->thread && now() > team->slice_end) team->last = launch;
        specc_barrier(self);
        if (team->last == launch) end = launch + 1;
    }
    set_float_mode(callers_mode);
    self->ran += seconds_of(CLOCK_THREAD_CPUTIME_ID) - began;
    specc_barrier(self); /* nobody is still reading the call or the gates when they are rewritten */
    return launch;
}

static void await_call(struct worker *self) {
    double deadline = now() + SECONDS_BEFORE_SLEEP;
    for (unsigned spins = 0; now() < deadline; spins++) {
        if (!sem_trywait(&self->called)) return;
        wait_a_little(spins);
    }
    while (sem_wait(&self->called)) continue; /* interrupted */
}

static void *serve(void *argument) {
    struct worker *self = argument;
    for (await_call(self); self->team->next; await_call(self)) walk(self);
    return NULL;
}

static void call(struct team *team, const struct launch *next) {
    team->next = next;
    team->last = NULL;
    team->steps_before = team->workers->steps;
    for (int64_t i = 1; i < team->size; i++) sem_post(&team->workers[i].called);
}

/* Dropping k of n threads gives up k/n of the team's power, so it pays if k each lost more of the slice than that. */
static int64_t threads_to_drop(const struct team *team) {
    for (int64_t k = team->size - 1; k > 0; k--) {
        double enough = team->slice_seconds * (team->size - k) / team->size;
        int64_t starved = 0;
        for (int64_t i = 0; i < team->size; i++) starved += team->workers[i].ran < enough;
        if (starved >= k) return k;
    }
    return 0;
}

static void resize(struct team *team) {
    int64_t dropped = threads_to_drop(team);
    if (dropped) {
        team->size -= dropped;
        team->pause_end = now() + team->pause;
        if (team->pause < LONGEST_PAUSE) team->pause *= 2;
    } else if (team->size == team->started) {
        if (team->pause > FIRST_PAUSE) team->pause /= 2;
    } else if (now() > team->pause_end) {
        team->size = 2 * team->size < team->started ? 2 * team->size : team->started;
    }
    team->slice_seconds = 0;
    for (int64_t i = 0; i < team->started; i++) team->workers[i].ran = 0;
}

/* Returns the seconds spent drafting. A slice counts only the time inside rounds, and may span many. */
static double one_round(struct team *team, const struct launch *next) {
    team->drafting_began = 0;
    while (next < team->end) {
        double began = now();
        team->slice_end = began + SLICE_SECONDS - team->slice_seconds;
        call(team, next);
        next = walk(team->workers);
        if ((team->slice_seconds += now() - began) > SLICE_SECONDS) resize(team);
    }
    return team->drafting_began ? now() - team->drafting_began : 0;
}

/* Up to `rounds`, while each leaves `*rows` above 0. Returns the seconds spent drafting. */
double specc_replay(struct team *team, const struct launch *launches, int64_t count, int64_t rounds,
                    const int32_t *rows) {
    team->end = launches + count;
    double drafting = one_round(team, launches);
    for (int64_t done = 1; done < rounds && *rows; done++) drafting += one_round(team, launches);
    return drafting;
}

/* A launch that only reads the `operands[1]` bytes at `operands[0]`: the roofline for decoding. */
int32_t specc_stream(const int64_t *operands, struct worker *self) {
    enum { STREAMS = 2, AHEAD = 4096 };
    int64_t part = operands[1] / self->threads / STREAMS / LINE * LINE;
    const char *own = (const char *)operands[0] + self->thread * STREAMS * part;
    for (int64_t at = 0; at < part; at += LINE)
        for (int stream = 0; stream < STREAMS; stream++) {
            __builtin_prefetch(own + stream * part + at + AHEAD, 0, 2);
            (void)*(const volatile char *)(own + stream * part + at);
        }
    return 0;
}

void specc_stop(struct team *team) {
    team->size = team->started;
    call(team, NULL);
    for (int64_t i = 1; i < team->started; i++) pthread_join(team->workers[i].handle, NULL);
    free(team);
}

/* `scratch` holds each thread's private bytes, then the shared ones. NULL if the threads cannot start. */
struct team *specc_start(int64_t threads, char *scratch, int64_t private_bytes) {
    size_t size = sizeof(struct team) + threads * sizeof(struct worker);
    struct team *team = aligned_alloc(LINE, size);
    if (!team) return NULL;
    *team = (struct team){.size = threads, .private_bytes = private_bytes, .scratch = scratch, .pause = FIRST_PAUSE};
    sigset_t all, callers;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* of truncated weights, which is fatal if it is blocked */
    pthread_sigmask(SIG_SETMASK, &all, &callers); /* signals are for the host's threads */
    for (int64_t i = 0; i < threads; team->started = ++i) {
        struct worker *worker = team->workers + i;
        *worker = (struct worker){.thread = i, .private_scratch = scratch + i * private_bytes, .team = team};
        sem_init(&worker->called, 0, 0);
        if (i && pthread_create(&worker->handle, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (team->started == threads) return team;
    specc_stop(team);
    return NULL;
}

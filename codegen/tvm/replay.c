/* Replays a launch plan on a team of threads: the one native call of a round.
 *
 * Every thread walks the whole plan, and they meet after each launch. TVM's own pool would wake its
 * threads for each kernel, and would tie the artifact to TVM's runtime.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* glibc 2.32 and 2.34 gave these new versions, which would keep the artifact from loading on older systems. */
#if defined(__GLIBC__) && defined(__x86_64__)
__asm__(".symver pthread_create, pthread_create@GLIBC_2.2.5");
__asm__(".symver pthread_join, pthread_join@GLIBC_2.2.5");
__asm__(".symver pthread_sigmask, pthread_sigmask@GLIBC_2.2.5");
#endif

enum { LINE = 64, SPINS_BEFORE_YIELD = 256 };
static const double SECONDS_BEFORE_SLEEP = 0.002; /* longer than the host takes between rounds */

struct team;

/* Kernels read the first four words. */
struct worker {
    _Alignas(LINE) int64_t thread;
    int64_t threads;
    char *private_scratch, *shared_scratch;
    struct team *team;
    pthread_t handle;
    _Alignas(LINE) _Atomic uint64_t items; /* those still to do: the first, and the end in the high half */
};

struct launch {
    int32_t (*kernel)(const int64_t *operands, struct worker *);
    const int64_t *operands;
    const int32_t *gate; /* a row count: the launch is skipped while it is 0 */
    int64_t drafting;
};

struct team {
    _Alignas(LINE) atomic_uint_fast64_t arrivals;
    _Alignas(LINE) atomic_uint_fast64_t calls;
    const struct launch *launches; /* NULL tells the threads to end */
    const int32_t *rows;           /* a count: once a round leaves it 0, no more follow */
    int64_t launch_count, rounds, started;
    pthread_mutex_t lock;
    pthread_cond_t called;
    struct worker workers[];
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Yielding lets a team that has more threads than cores make progress. */
static void wait_a_little(unsigned spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#ifdef __x86_64__
    else _mm_pause();
#endif
}

int32_t specc_barrier(struct worker *self) {
    if (self->threads == 1) return 0;
    atomic_uint_fast64_t *arrivals = &self->team->arrivals;
    uint64_t all = (atomic_fetch_add(arrivals, 1) / self->threads + 1) * self->threads;
    for (unsigned spins = 0; atomic_load_explicit(arrivals, memory_order_acquire) < all; spins++)
        wait_a_little(spins);
    return 0;
}

/* Before a barrier, each thread claims a run of items; after it, `specc_take` gives them out. */
int32_t specc_claim(struct worker *self, int64_t first, int64_t end) {
    atomic_store_explicit(&self->items, first | end << 32, memory_order_relaxed);
    return 0;
}

/* The thread's next item, or -1. One that runs out takes over the far half of a slower thread's run. */
int32_t specc_take(struct worker *self) {
    for (int64_t i = 0; i < self->threads; i++) {
        struct worker *owner = self->team->workers + (self->thread + i) % self->threads;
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

/* Returns the seconds spent drafting. */
static double one_round(struct worker *self) {
    const struct launch *launch = self->team->launches, *end = launch + self->team->launch_count;
    double drafting_began = 0;
    for (; launch < end; launch++) {
        if (launch->drafting && !drafting_began) drafting_began = now();
        if (*launch->gate) {
            launch->kernel(launch->operands, self);
            specc_barrier(self);
        }
    }
    return drafting_began ? now() - drafting_began : 0;
}

static double walk(struct worker *self) {
#ifdef __x86_64__
    /* One rounding mode on every thread, and no slow subnormals. */
    unsigned callers_mode = _mm_getcsr();
    _mm_setcsr(0x9FC0);
#endif
    double drafting = one_round(self);
    for (int64_t done = 1; done < self->team->rounds && *self->team->rows; done++) drafting += one_round(self);
    specc_barrier(self); /* nobody is still reading gates when the host rewrites them */
#ifdef __x86_64__
    _mm_setcsr(callers_mode);
#endif
    return drafting;
}

static void await_call(struct team *team, uint64_t served) {
    double deadline = now() + SECONDS_BEFORE_SLEEP;
    for (unsigned spins = 0; now() < deadline; spins++) {
        if (atomic_load(&team->calls) != served) return;
        wait_a_little(spins);
    }
    pthread_mutex_lock(&team->lock);
    while (atomic_load(&team->calls) == served) pthread_cond_wait(&team->called, &team->lock);
    pthread_mutex_unlock(&team->lock);
}

static void *serve(void *argument) {
    struct worker *self = argument;
    for (uint64_t served = 0;; served++) {
        await_call(self->team, served);
        if (!self->team->launches) return NULL;
        walk(self);
    }
}

static void announce(struct team *team, const struct launch *launches, int64_t count) {
    team->launches = launches;
    team->launch_count = count;
    pthread_mutex_lock(&team->lock);
    atomic_fetch_add(&team->calls, 1);
    pthread_cond_broadcast(&team->called);
    pthread_mutex_unlock(&team->lock);
}

/* Returns the seconds spent drafting. */
double specc_replay(struct team *team, const struct launch *launches, int64_t count, int64_t rounds,
                    const int32_t *rows) {
    team->rounds = rounds;
    team->rows = rows;
    announce(team, launches, count);
    return walk(team->workers);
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
    announce(team, NULL, 0);
    for (int64_t i = 1; i < team->started; i++) pthread_join(team->workers[i].handle, NULL);
    pthread_cond_destroy(&team->called);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

/* `scratch` holds each thread's private bytes, then the shared ones. NULL if the threads cannot start. */
struct team *specc_start(int64_t threads, char *scratch, int64_t private_bytes) {
    size_t size = sizeof(struct team) + threads * sizeof(struct worker);
    struct team *team = aligned_alloc(LINE, size);
    if (!team) return NULL;
    memset(team, 0, size);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->called, NULL);
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers); /* signals are for the host's threads */
    for (int64_t i = 0; i < threads; team->started = ++i) {
        struct worker *worker = team->workers + i;
        *worker = (struct worker){i, threads, scratch + i * private_bytes, scratch + threads * private_bytes, team};
        if (i && pthread_create(&worker->handle, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (team->started == threads) return team;
    specc_stop(team);
    return NULL;
}

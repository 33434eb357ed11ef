/* Stands in for replay.c in `many_cores.py`: any number of threads take turns on one core, and each is timed
 * from one barrier to the next. */
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>

enum { STACK_BYTES = 1 << 18, MOST_PHASES = 4 };

struct worker {
    _Alignas(64) int64_t thread;
    int64_t threads;
    char *private_scratch, *shared_scratch;
    int64_t next, end, is_done;
    ucontext_t context;
    char stack[STACK_BYTES];
};

struct launch {
    int32_t (*kernel)(const int64_t *operands, struct worker *);
    const int64_t *operands;
    const int32_t *gate;
    int64_t drafting;
};

/* The caller's arrays: `[launch][phase][thread]`, and for each launch whether its threads claimed items. */
double *specc_seconds, *specc_claims;

static ucontext_t scheduler;
static struct worker *running;
static const struct launch *launch;
static double began, ended, claims;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int32_t specc_barrier(struct worker *self) {
    ended = now();
    swapcontext(&self->context, &scheduler);
    began = now();
    return 0;
}

/* Nothing is stolen, since the threads are equally fast. */
int32_t specc_claim(struct worker *self, int64_t first, int64_t end) {
    self->next = first, self->end = end, claims = 1;
    return 0;
}

int32_t specc_take(struct worker *self) { return self->next < self->end ? self->next++ : -1; }

static void run(void) {
    began = now();
    launch->kernel(launch->operands, running);
    ended = now();
    running->is_done = 1;
}

static void time_launch(struct worker *team, int64_t number) {
    for (struct worker *each = team; each < team + team->threads; each++) {
        getcontext(&each->context);
        each->context.uc_stack = (stack_t){.ss_sp = each->stack, .ss_size = STACK_BYTES};
        each->context.uc_link = &scheduler, each->is_done = 0;
        makecontext(&each->context, run, 0);
    }
    claims = 0;
    for (int64_t phase = 0; !team->is_done; phase++) {
        if (phase == MOST_PHASES) abort();
        for (running = team; running < team + team->threads; running++) {
            swapcontext(&scheduler, &running->context);
            specc_seconds[(number * MOST_PHASES + phase) * team->threads + running->thread] = ended - began;
        }
    }
    specc_claims[number] = claims;
}

double specc_replay(struct worker *team, const struct launch *launches, int64_t count) {
    for (launch = launches; launch < launches + count; launch++)
        if (*launch->gate) time_launch(team, launch - launches);
    return 0;
}

struct worker *specc_start(int64_t threads, char *scratch, int64_t private_bytes) {
    struct worker *team = aligned_alloc(64, threads * sizeof *team);
    for (int64_t i = 0; team && i < threads; i++) {
        team[i].thread = i, team[i].threads = threads;
        team[i].private_scratch = scratch + i * private_bytes;
        team[i].shared_scratch = scratch + threads * private_bytes;
    }
    return team;
}

void specc_stop(struct worker *team) { free(team); }

/* Runs an artifact's kernels for the emulated executor, in memory that the two share.
 *
 * Arguments  the library, threads, private and shared bytes, and the files of the arena, the pool and the weights
 * Reads      the launches, and then a line for each call: its first launch, how many, and its rounds
 * Writes     each call's seconds of drafting
 */
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct launch {
    void *kernel;
    char **operands, *gate;
    int64_t drafting;
};

static int64_t number(void) {
    int64_t value;
    if (scanf("%ld", &value) != 1) exit(0);
    return value;
}

static char *mapped(const char *path, int protection) {
    int file = open(path, protection & PROT_WRITE ? O_RDWR : O_RDONLY);
    char *start = mmap(NULL, lseek(file, 0, SEEK_END), protection, MAP_SHARED, file, 0);
    assert(start != MAP_FAILED);
    return start;
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    void *(*start)(int64_t, char *, int64_t) = dlsym(library, "specc_start");
    double (*replay)(void *, struct launch *, int64_t, int64_t, char *) = dlsym(library, "specc_replay");
    int64_t threads = atol(arguments[2]), private_bytes = atol(arguments[3]), shared_bytes = atol(arguments[4]);
    void *team = start(threads, aligned_alloc(4096, threads * private_bytes + shared_bytes + 4096), private_bytes);
    char *arena = mapped(arguments[5], PROT_READ | PROT_WRITE);
    char *spaces[] = {arena, mapped(arguments[6], PROT_READ | PROT_WRITE), mapped(arguments[7], PROT_READ)};

    char *rows = arena + number(), name[256];
    int64_t total = number();
    struct launch *launches = calloc(total, sizeof *launches);
    for (struct launch *each = launches; each < launches + total; each++) {
        assert(scanf("%255s", name) == 1 && (each->kernel = dlsym(library, name)));
        each->gate = arena + number();
        each->drafting = number();
        int64_t words = 2 * number();
        each->operands = calloc(words, sizeof(char *));
        for (int64_t i = 0; i < words; i++) {
            char *space = spaces[number()];
            each->operands[i] = space + number();
        }
    }
    for (puts("0"); !fflush(stdout);) {
        int64_t first = number(), length = number(), rounds = number();
        printf("%g\n", replay(team, launches + first, length, rounds, rows));
    }
}

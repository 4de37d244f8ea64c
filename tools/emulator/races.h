/* Finds two threads of one launch that touch the same word, unless both only read or both use atomics. */
#include <stdint.h>
#include <sys/mman.h>

enum { READ, WRITE, ATOMIC, KINDS };
enum { NOBODY = -1, SEVERAL = -2, WORD = 4, PAGE_BITS = 24, ADDRESS_BITS = 47 };

void (*emulator_on_conflict)(const char *kernel, int first, int second);

/* Who has touched a word in which way. Its page of these is mapped when it is first needed. */
typedef struct { int launch, thread[KINDS]; } Shadow;
static Shadow *pages[1 << (ADDRESS_BITS - PAGE_BITS)];
static char conflicts[KINDS][KINDS];

static Shadow *shadow_of(uint64_t word) {
    uint64_t words = (1 << PAGE_BITS) / WORD;
    Shadow **page = &pages[word / words];
    if (!*page) *page = mmap(0, words * sizeof(Shadow), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *page + word % words;
}

static void watch(int launch, int thread, uint64_t address, int bytes, int kind) {
    for (uint64_t word = address / WORD; word <= (address + bytes - 1) / WORD; word++) {
        Shadow *shadow = shadow_of(word);
        if (shadow->launch != launch) *shadow = (Shadow){launch, {NOBODY, NOBODY, NOBODY}};
        int *by = shadow->thread;
        for (int other = 0; other < KINDS; other++)
            if (by[other] != NOBODY && by[other] != thread && (other != kind || kind == WRITE))
                conflicts[other][kind] = conflicts[kind][other] = 1;
        by[kind] = by[kind] == NOBODY || by[kind] == thread ? thread : SEVERAL;
    }
}

static void report_conflicts(const char *kernel) {
    for (int first = 0; first < KINDS; first++)
        for (int second = first; second < KINDS; second++) {
            if (conflicts[first][second] && emulator_on_conflict) emulator_on_conflict(kernel, first, second);
            conflicts[first][second] = 0;
        }
}

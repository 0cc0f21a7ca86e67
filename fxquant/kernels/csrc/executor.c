/* Runs a list of steps inside one parallel region of PyTorch's own thread pool.
 *
 * There are no barriers. Each thread claims tasks from its own share of a phase, then from the
 * others' shares, and waits only until the phase's tasks are done. So the result does not depend
 * on how many threads really turn up, and a thread that loses its core holds up one task at most. */
#include "kernels.h"
#include <stdatomic.h>

#ifdef _WIN32
#include <windows.h>
#define yield_core() SwitchToThread()
#else
#include <sched.h>
#define yield_core() sched_yield()
#endif

#define SPINS_BEFORE_YIELD 4096
#define WAITING_PREFETCH_BYTES (96 << 10)

static const kernel *const KERNELS[] = {
    [STEP_LINEAR] = &LINEAR_KERNEL, [STEP_LOOKUP] = &LOOKUP_KERNEL, [STEP_NORMALIZE] = &NORMALIZE_KERNEL,
    [STEP_MAP] = &MAP_KERNEL,       [STEP_POOL] = &POOL_KERNEL,     [STEP_ATTEND] = &ATTEND_KERNEL,
    [STEP_REDUCE] = &REDUCE_KERNEL, [STEP_ROUTE] = &ROUTE_KERNEL,   [STEP_EXPERTS] = &EXPERTS_KERNEL,
    [STEP_MIX] = &MIX_KERNEL,       [STEP_RECUR] = &RECUR_KERNEL,
};

typedef union {
    linear_step linear;
    lookup_step lookup;
    normalize_step normalize;
    map_step map;
    pool_step pool;
    attend_step attend;
    experts_step experts;
    reduce_step reduce;
    route_step route;
    mix_step mix;
    recur_step recur;
} any_step;

/* A program is, for each step, its kind and then its struct's words. What changes from call to
 * call comes from slots: each word has the slot at the same place in `sources` added to it. */
typedef struct {
    const int64_t *words;
    const int16_t *sources;
    int64_t length;
    const int64_t *slots;
    char *scratch;
    int64_t scratch_bytes;
    int threads;
    atomic_bool bad_index;
    _Alignas(64) _Atomic int64_t finished;
    struct {
        _Alignas(64) _Atomic int64_t next; /* tasks are numbered on through all phases */
    } shares[MAX_THREADS];
} job;

static const kernel *read_step(const job *j, int64_t *at, any_step *step) {
    const kernel *k = KERNELS[j->words[(*at)++]];
    __builtin_prefetch(j->sources + *at + k->step_bytes / 8);
    for (size_t i = 0; i < k->step_bytes / 8; i++, ++*at) {
        int64_t word = j->words[*at] + j->slots[j->sources[*at]];
        __builtin_prefetch(j->words + *at + k->step_bytes / 8);
        memcpy((char *)step + 8 * i, &word, 8);
    }
    return k;
}

/* The next unclaimed task in [first, stop), or -1. A counter below `first` is an earlier phase's. */
INLINE int64_t claim(_Atomic int64_t *next, int64_t first, int64_t stop) {
    int64_t seen = atomic_load_explicit(next, memory_order_relaxed);
    while (MAX(seen, first) < stop) {
        int64_t task = MAX(seen, first);
        if (atomic_compare_exchange_weak_explicit(next, &seen, task + 1, memory_order_relaxed,
                                                  memory_order_relaxed))
            return task;
    }
    return -1;
}

/* The memory bus would idle while threads wait for each other, so they fetch what they will read next. */
static void wait_for(job *j, int64_t tasks, read_ahead upcoming) {
    for (int64_t spins = 0, fetched = 0; atomic_load_explicit(&j->finished, memory_order_acquire) < tasks;) {
        if (upcoming.count && fetched * upcoming.count < WAITING_PREFETCH_BYTES) {
            prefetch_streams(upcoming, fetched, fetched + 128);
            fetched += 128;
            continue;
        }
        if (++spins > SPINS_BEFORE_YIELD)
            yield_core();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

static void work(int64_t thread, int64_t end, void *context) {
    (void)end;
    job *j = context;
    const int threads = j->threads;
    worker self = {j->scratch + thread * j->scratch_bytes, threads, -1, false, {0}};
    any_step step;
    for (int64_t at = 0, base = 0; at < j->length;) {
        const kernel *k = read_step(j, &at, &step);
        for (int phase = 0; phase < k->phases; phase++) {
            int64_t tasks = k->tasks(&step, phase, threads), done = 0;
            if (tasks == 0)
                continue;
            self.loaded = -1;
            const int64_t own = ceil_div(thread * tasks, threads);
            wait_for(j, base, k->first_read ? k->first_read(&step, own, threads) : (read_ahead){0});
            for (int i = 0; i < threads; i++) {
                int share = (thread + i) % threads;
                int64_t first = base + ceil_div(share * tasks, threads);
                int64_t stop = base + ceil_div((share + 1) * tasks, threads);
                for (int64_t task; (task = claim(&j->shares[share].next, first, stop)) >= 0; done++)
                    k->run(&step, phase, task - base, &self);
            }
            if (done)
                atomic_fetch_add_explicit(&j->finished, done, memory_order_release);
            base += tasks;
        }
    }
    if (self.bad_index)
        atomic_store(&j->bad_index, true);
}

EXPORT int64_t fxq_panel_columns(void) { return PANEL; }

/* Bytes of scratch that each thread needs. No slot may affect it, so none is read. */
EXPORT int64_t fxq_scratch_bytes(const int64_t *words, int64_t length) {
    int64_t most = 0;
    for (int64_t at = 0; at < length;) {
        const kernel *k = KERNELS[words[at++]];
        any_step step;
        memcpy(&step, words + at, k->step_bytes);
        at += k->step_bytes / 8;
        if (k->scratch_bytes)
            most = MAX(most, k->scratch_bytes(&step));
    }
    return round_up(most, 64);
}

/* Returns 0, or 1 if a step met an index out of range, or 2 if the thread pool failed. */
EXPORT int64_t fxq_run(const int64_t *words, const int16_t *sources, int64_t length, const int64_t *slots,
                       char *scratch, int64_t scratch_bytes, int64_t threads, parallel_for pool) {
    job j;
    j.words = words;
    j.sources = sources;
    j.length = length;
    j.slots = slots;
    j.scratch = scratch;
    j.scratch_bytes = scratch_bytes;
    j.threads = pool ? MIN(threads, MAX_THREADS) : 1;
    atomic_init(&j.bad_index, false);
    atomic_init(&j.finished, 0);
    for (int i = 0; i < j.threads; i++)
        atomic_init(&j.shares[i].next, 0);
    if (j.threads == 1)
        work(0, 1, &j);
    else if (pool(0, j.threads, 1, work, &j) != 0)
        return 2;
    return atomic_load(&j.bad_index);
}

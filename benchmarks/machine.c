// Prints the bytes a second that THREADS threads can read from memory, and their float32 operations a second.
// It shares no code with the kernels, so that it can judge them. Compile it with -O2 -march=native -ffp-contract=fast.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

// Enough independent sums to keep every multiply-add unit busy.
#if defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif

#define LINE_BYTES 64
// Far more than any cache holds.
#define BYTES_A_THREAD (256ul << 20)
#define ROUNDS 4000000
#define REPEATS 5

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

static pthread_barrier_t barrier;
static volatile float sink = 1e-9f;
static double bandwidth, rate;
static int threads;

static double once_all_arrive(void) {
    pthread_barrier_wait(&barrier);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// Reading one word brings in its whole line.
static void read_all(const char *memory, size_t streams) {
    size_t length = BYTES_A_THREAD / streams / 4096 * 4096 - 5 * LINE_BYTES;
    long total = 0;
    for (size_t at = 0; at < length; at += LINE_BYTES)
        for (size_t stream = 0; stream < streams; stream++) total += *(const long *)(memory + stream * length + at);
    sink = total * 0.0f + 1e-9f;
}

static void multiply_add(void) {
    Vector sums[SUMS], factor = (Vector){0} + sink;
    for (int index = 0; index < SUMS; index++) sums[index] = factor + (float)index;
    for (long round = 0; round < ROUNDS; round++)
#pragma GCC unroll 24
        for (int index = 0; index < SUMS; index++) sums[index] = sums[index] * factor + factor;
    for (int index = 1; index < SUMS; index++) sums[0] += sums[index];
    for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) sink = sums[0][lane] * 0.0f + 1e-9f;
}

static void keep_best(double *best, double amount, double began, int leads) {
    double each_second = amount * threads / (once_all_arrive() - began);
    if (leads && each_second > *best) *best = each_second;
}

static void *measure(void *leads) {
    char *memory = aligned_alloc(2ul << 20, BYTES_A_THREAD);
    if (!memory) abort();
    madvise(memory, BYTES_A_THREAD, MADV_HUGEPAGE);
    memset(memory, 1, BYTES_A_THREAD);
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        // Processors differ in how many streams keep the most reads in flight.
        for (size_t streams = 1; streams <= 8; streams *= 2) {
            double began = once_all_arrive();
            read_all(memory, streams);
            keep_best(&bandwidth, BYTES_A_THREAD, began, leads != NULL);
        }
        double began = once_all_arrive();
        multiply_add();
        keep_best(&rate, 2.0 * ROUNDS * SUMS * (VECTOR_BYTES / sizeof(float)), began, leads != NULL);
    }
    return NULL;
}

int main(int count, char **arguments) {
    threads = count == 2 ? atoi(arguments[1]) : 0;
    if (threads < 1) return fputs("usage: machine THREADS\n", stderr), 2;
    pthread_barrier_init(&barrier, NULL, threads);
    for (int index = 1; index < threads; index++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, measure, NULL)) abort();
    }
    measure(&threads);
    printf("%.0f %.0f\n", bandwidth, rate);
}

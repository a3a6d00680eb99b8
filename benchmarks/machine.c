// Prints the bytes a second that THREADS threads can read from memory, and their operations a second in float32, with
// 16-bit inputs and with 8-bit inputs. The last two are 0 without instructions for them, and AMX is not counted.
// It shares no code with the kernels, so that it can judge them. Compile it with -O2 -march=native -ffp-contract=fast.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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

// Each adds to `sum` the dot products of two vectors, with this many products in a lane.
#if defined(__AVX512BF16__)
#define HALF_PRODUCTS 2
#define HALF(sum, x) _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x)
#elif defined(__AVX512VNNI__)
#define HALF_PRODUCTS 2
#define HALF(sum, x) _mm512_dpwssd_epi32((__m512i)sum, (__m512i)x, (__m512i)x)
#elif defined(__AVX512BW__)
#define HALF_PRODUCTS 2
#define HALF(sum, x) _mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)sum, (__m512i)x))
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define HALF_PRODUCTS 2
#define HALF(sum, x) _mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)sum, (__m256i)x))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HALF_PRODUCTS 4
#define HALF(sum, x) vbfmmlaq_f32(sum, (bfloat16x8_t)x, (bfloat16x8_t)x)
#else
#define HALF_PRODUCTS 0
#define HALF(sum, x) sum
#endif

#if defined(__AVX512VNNI__)
#define INT8_PRODUCTS 4
#define INT8(sum, x) _mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)x)
#elif defined(__AVX512BW__)
#define INT8_PRODUCTS 4
#define INT8(sum, x) _mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)sum, (__m512i)x))
#elif defined(__AVXVNNI__)
#define INT8_PRODUCTS 4
#define INT8(sum, x) _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x)
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define INT8_PRODUCTS 4
#define INT8(sum, x) _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)sum, (__m256i)x))
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#define INT8_PRODUCTS 8
#define INT8(sum, x) vmmlaq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)x)
#elif defined(__ARM_FEATURE_DOTPROD)
#define INT8_PRODUCTS 4
#define INT8(sum, x) vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)x)
#else
#define INT8_PRODUCTS 0
#define INT8(sum, x) sum
#endif

#define FLOAT32(sum, x) (sum * x + x)

static pthread_barrier_t barrier;
static volatile float sink = 1e-9f, unused;
static double bandwidth, rates[3];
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

// Without this, GCC keeps a copy of each sum for each type that it is cast to, and runs out of registers.
#if defined(__x86_64__)
#define IN_A_REGISTER(sum) __asm__("" : "+v"(sum))
#else
#define IN_A_REGISTER(sum)
#endif

#define EACH_SUM _Pragma("GCC unroll 24") for (int index = 0; index < SUMS; index++)
#define REPEATEDLY(name, step)                                                                      \
    static void name(void) {                                                                        \
        Vector sums[SUMS], factor = (Vector){0} + sink, total = {0};                                \
        EACH_SUM sums[index] = factor + (float)index;                                               \
        for (long round = 0; round < ROUNDS; round++)                                               \
            EACH_SUM {                                                                              \
                Vector sum = (Vector)step(sums[index], factor);                                     \
                IN_A_REGISTER(sum);                                                                 \
                sums[index] = sum;                                                                  \
            }                                                                                       \
        EACH_SUM total += sums[index];                                                              \
        for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) unused = total[lane];    \
    }

REPEATEDLY(in_float32, FLOAT32)
REPEATEDLY(in_16_bits, HALF)
REPEATEDLY(in_int8, INT8)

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
        void (*const kinds[])(void) = {in_float32, in_16_bits, in_int8};
        const int products[] = {1, HALF_PRODUCTS, INT8_PRODUCTS};
        for (int kind = 0; kind < 3; kind++) {
            double began = once_all_arrive(), lanes = VECTOR_BYTES / sizeof(float);
            kinds[kind]();
            keep_best(&rates[kind], 2.0 * ROUNDS * SUMS * lanes * products[kind], began, leads != NULL);
        }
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
    printf("%.0f %.0f %.0f %.0f\n", bandwidth, rates[0], rates[1], rates[2]);
}

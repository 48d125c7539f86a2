/* Seeded random numbers for test inputs (SplitMix64). The golden vectors depend on these bits. */
#ifndef TESTS_RANDOM_H
#define TESTS_RANDOM_H

#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))
#define PICK(random, array) ((array)[random_below(random, COUNT(array))])

typedef struct rng {
    uint64_t state;
} rng;

static inline uint64_t random_bits(rng *random) {
    uint64_t bits = random->state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31);
}

/* In [0, limit), for a limit of at most 2^32. */
static inline int64_t random_below(rng *random, int64_t limit) {
    return (int64_t)(((random_bits(random) >> 32) * (uint64_t)limit) >> 32);
}

/* In [low, high]. */
static inline int64_t random_between(rng *random, int64_t low, int64_t high) {
    return low + random_below(random, high - low + 1);
}

static inline bool one_in(rng *random, int64_t odds) {
    return random_below(random, odds) == 0;
}

/* In [0, 1). */
static inline float random_unit(rng *random) {
    return (float)(random_bits(random) >> 40) * 0x1p-24F;
}

/* Roughly N(0, 1): a sum of four uniforms. */
static inline float random_normal(rng *random) {
    uint64_t bits = random_bits(random);
    uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (float)((int32_t)sum - 131070) * (1.0F / 37837.0F);
}

/* Writes a random permutation of [0, count). */
static inline void random_order(rng *random, int64_t *order, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t other = random_below(random, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

#endif

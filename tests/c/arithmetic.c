/* Holds the core's arithmetic to what its comments state. Every back end shares it, so a fault here
 * would pass the parity test.
 *
 * Sweeps take every n-th bit pattern, with n from the command line; 1 is exhaustive. */
#include "base/band.h"
#include "base/race.h"

#include "harness.h"
#include "random.h"

#include <stdio.h>
#include <stdlib.h>

#if __has_include(<Random123/philox.h>)
#include <Random123/philox.h>
#define HAS_RANDOM123
#endif

static uint32_t stride = 509;

static bool philox_gives(const uint32_t counter[4], const uint32_t key[2],
                         const uint32_t expected[4]) {
    nt_words words = nt_philox((nt_words){counter[0], counter[1], counter[2], counter[3]},
                               (uint64_t)key[1] << 32 | key[0]);
    return words.x == expected[0] && words.y == expected[1] && words.z == expected[2] &&
           words.w == expected[3];
}

static void philox_gives_the_known_answers(void) {
    static const struct {
        uint32_t counter[4], key[2], expected[4];
    } answers[] = {
        {{0, 0, 0, 0}, {0, 0}, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
        {{~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}, {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
        {{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
         {0xa4093822, 0x299f31d0},
         {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}}};
    for (int i = 0; i < COUNT(answers); i++) {
        CHECK(philox_gives(answers[i].counter, answers[i].key, answers[i].expected),
              "Philox misses known answer %d", i);
    }
}

static void philox_equals_random123(void) {
#ifdef HAS_RANDOM123
    rng random = {1};
    for (int i = 0; i < 100000; i++) {
        uint64_t bits[3] = {0};
        for (int part = 0; part < 3; part++) {
            bits[part] = random_bits(&random);
        }
        philox4x32_ctr_t counter;
        philox4x32_key_t key;
        memcpy(&counter, bits, sizeof counter);
        memcpy(&key, &bits[2], sizeof key);
        philox4x32_ctr_t expected = philox4x32(counter, key);
        if (!CHECK(philox_gives(counter.v, key.v, expected.v), "Philox differs on input %d", i)) {
            return;
        }
    }
#else
    printf("comparison with Random123 skipped: its headers were not found\n");
#endif
}

/* ---- Sweeps --------------------------------------------------------------------------------- */

/* Checks that error(bits) < limit over [first, last], ends included. */
static void sweep(const char *name, double (*error)(uint32_t), uint32_t first, uint32_t last,
                  double limit) {
    double worst = error(last);
    uint32_t worst_bits = last;
    for (uint64_t bits = first; bits < last && !isnan(worst); bits += stride) {
        double found = error((uint32_t)bits);
        if (!(found <= worst)) {
            worst = found;
            worst_bits = (uint32_t)bits;
        }
    }
    printf("%-44s worst %10.3e at 0x%08x, limit %g\n", name, worst, worst_bits, limit);
    CHECK(worst < limit, "%s is past its limit", name);
}

/* Over the floats between two of the same sign, the one nearer to zero first. */
static void sweep_floats(const char *name, double (*error)(uint32_t), float first, float last,
                         double limit) {
    sweep(name, error, nt_float_bits(first), nt_float_bits(last), limit);
}

static double relative_error(float actual, double exact) {
    return actual == exact ? 0 : fabs(actual / exact - 1);
}

static double log1p_error(uint32_t bits) {
    float f = nt_bits_float(bits);
    return relative_error(nt_log1p_near_zero(f), log1p((double)f));
}

static double log_error(uint32_t bits) {
    float x = nt_bits_float(bits);
    return relative_error(nt_log(x), log((double)x));
}

static double minus_log1m_error(uint32_t bits) {
    float u = nt_bits_float(bits);
    return relative_error(nt_minus_log1m(u), -log1p(-(double)u));
}

static double exp2_error(uint32_t bits) {
    float x = nt_bits_float(bits);
    int32_t shift = (int32_t)(bits % 65);
    return relative_error(nt_exp2_shifted(x, shift), ldexp(exp2((double)x), shift));
}

/* Above 2^23 nt_mass_wobble allows for the error. Below, rounding to an integer would add to it. */
static double exp2_rise(uint32_t bits) {
    return nt_exp2_shifted(nt_bits_float(bits + 1), 0) / nt_exp2_shifted(nt_bits_float(bits), 0);
}

static double rounding_error(uint32_t bits) {
    float x = nt_bits_float(bits);
    return fabs((double)nt_round(x) - nearbyint((double)x));
}

static void errors_are_as_stated(void) {
    sweep_floats("nt_log1p_near_zero above 0", log1p_error, 0.0F, 0.41421356F, 1.5e-7);
    sweep_floats("nt_log1p_near_zero below 0", log1p_error, -0.0F, -0.29289321F, 1.5e-7);
    sweep_floats("nt_log", log_error, FLT_TRUE_MIN, FLT_MAX, 2e-7);
    sweep_floats("nt_minus_log1m", minus_log1m_error, FLT_TRUE_MIN, 0x1.fffffep-1F, 3e-7);
    sweep_floats("nt_exp2_shifted", exp2_error, -0.0F, -64.0F, 2e-7);
    sweep_floats("nt_exp2_shifted falls", exp2_rise, -16.0F, -0x1.fffffep5F, 1);
    sweep_floats("nt_round", rounding_error, 0.0F, 0x1p51F, 0.5);
    for (int32_t shift = 0; shift <= 64; shift++) {
        CHECK(nt_exp2_shifted(0.0F, shift) == ldexpf(1, shift), "2^%d is not exact", shift);
    }
}

static double chord_above_log(uint32_t bits) {
    float x = nt_bits_float(bits);
    return nt_log_chord(x) - log((double)x);
}

static double chord_below_log(uint32_t bits) {
    return -chord_above_log(bits);
}

/* The low word 0 gives a block the least noise that its high word allows. */
static double luck_above_ceiling(uint32_t high_word) {
    float least = nt_exponential(high_word, 0x1p-33F) / NT_BLOCK;
    return -log((double)least) - nt_luck_ceiling(high_word);
}

static void bounds_are_as_stated(void) {
    sweep_floats("nt_log_chord above log", chord_above_log, FLT_MIN, FLT_MAX, 1e-4);
    sweep_floats("nt_log_chord below log", chord_below_log, FLT_TRUE_MIN, FLT_MAX, 0.06);
    sweep("luck above nt_luck_ceiling", luck_above_ceiling, 0, UINT32_MAX, 1e-4);
    /* The luckiest words decide most draws, and a sweep steps over them. */
    for (uint32_t high_word = 0; high_word < 65536; high_word++) {
        if (!CHECK(luck_above_ceiling(high_word) < 1e-4, "high word %u is luckier", high_word)) {
            return;
        }
    }
}

/* ---- Whole blocks --------------------------------------------------------------------------- */

static float random_value(rng *random, bool positive) {
    float value = nt_bits_float((uint32_t)random_between(random, 1, nt_float_bits(FLT_MAX)));
    if (one_in(random, 2)) {
        value = 30 * random_unit(random) + 0x1p-20F;
    }
    return positive || one_in(random, 2) ? value : -value;
}

/* A fast back end skips a block whose ceiling is below nt_ceiling_to_beat(the best score). */
static bool block_is_bounded(const nt_race *race, int32_t block, float value) {
    nt_block_noise noise = nt_noise_of_block(race->noise, block);
    float luck = nt_luck_ceiling(nt_block_high_word(race->noise, block));
    float ceiling = nt_score_ceiling(race, value, luck);
    bool bounded = noise.least > 0;
    for (int32_t lane = 0; lane < NT_BLOCK; lane++) {
        nt_entrant entrant = nt_enter(race, nt_make_key(value, block * NT_BLOCK + lane), noise);
        bounded &= lane == noise.lane ? entrant.noise == noise.least : entrant.noise >= noise.least;
        bounded &= ceiling >= nt_ceiling_to_beat(entrant.score);
    }
    return bounded;
}

static void no_token_outscores_its_ceiling(void) {
    static const float temperatures[] = {1e-5F, 0.01F, 0.7F, 1, 3, 1e30F, FLT_MAX};
    rng random = {2};
    for (uint32_t i = 0; i < 30000000 / (stride + 100); i++) {
        nt_race race = {.linear = one_in(&random, 4)};
        race.noise.seed = random_bits(&random);
        race.noise.position = random_bits(&random);
        race.inverse_temperature = race.linear ? 1 : 1 / (double)PICK(&random, temperatures);
        float value = random_value(&random, race.linear);
        int32_t block = (int32_t)random_below(&random, NEXTOK_MAX_VOCAB / NT_BLOCK);
        if (!CHECK(block_is_bounded(&race, block, value), "value %a, 1 / T %a, linear %d", value,
                   race.inverse_temperature, race.linear)) {
            return;
        }
    }
}

/* ---- Bands ---------------------------------------------------------------------------------- */

static bool is_in_band(double centre, uint32_t reach, float value) {
    nt_window all = {nt_lowest_key(-FLT_MAX), nt_make_key(FLT_MAX, 0)};
    return nt_in_window(nt_band(all, centre, reach), nt_make_key(value, 0));
}

static void a_reach_is_the_shortest_that_holds_its_value(void) {
    rng random = {3};
    for (uint32_t i = 0; i < 100000000 / (stride + 100); i++) {
        float value = one_in(&random, 20) ? 0 : random_value(&random, false);
        double centre = one_in(&random, 2) ? value : random_value(&random, false);
        centre -= ldexp(centre * random_unit(&random), -(int)random_below(&random, 56));
        uint32_t reach = nt_reach_of(nt_centre_at(centre), value);
        if (!CHECK(reach <= NT_LONGEST_REACH && is_in_band(centre, reach, value) &&
                       (reach == 0 || !is_in_band(centre, reach - 1, value)),
                   "centre %a, value %a, reach %x", centre, value, reach)) {
            return;
        }
    }
}

int main(int argc, char **argv) {
    if (argc > 1) {
        stride = (uint32_t)strtoul(argv[1], NULL, 10);
    }
    if (CHECK(stride > 0, "usage: %s [STRIDE]", argv[0])) {
        philox_gives_the_known_answers();
        philox_equals_random123();
        errors_are_as_stated();
        bounds_are_as_stated();
        no_token_outscores_its_ceiling();
        a_reach_is_the_shortest_that_holds_its_value();
    }
    return finish();
}

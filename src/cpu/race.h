/* The race. Each block's bound and least noise give a ceiling on its scores, so few are opened. */
#ifndef NT_CPU_RACE_H
#define NT_CPU_RACE_H

#include "cpu/work.h"

/* A longer list costs more to race token by token than the whole row does by its ceilings. */
#define NT_LONGEST_RACED_LIST 48

/* Ceilings are made for this many groups at once, which is a vector of Philox calls or more. */
#define NT_CEILING_GROUPS 2

NT_INLINE nt_key nt_race_list(const nt_work *work, const nt_race *race, int32_t count) {
    nt_entrant best = nt_nobody();
    float to_beat = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        const nt_key key = work->list.keys[i];
        const int32_t block = nt_key_token(key) / NT_BLOCK;
        const float luck = nt_luck_ceiling(nt_block_high_word(race->noise, block));
        if (nt_score_ceiling(race, nt_key_value(key), luck) >= to_beat) {
            const nt_entrant entrant = nt_enter(race, key, nt_noise_of_block(race->noise, block));
            best = nt_beats(entrant, best) ? entrant : best;
            to_beat = nt_ceiling_to_beat(best.score);
        }
    }
    return best.key;
}

/* The ceilings of NT_CEILING_GROUPS groups: -inf for a block whose bound is below `low`, else
 * finite or +inf. No bound counts for more than `high`. */
NT_INLINE void nt_make_ceilings(nt_race race, const float *restrict bounds, int32_t first_block,
                                float low, float high, float *restrict ceilings, bool linear) {
    enum { BLOCKS = NT_CEILING_GROUPS * NT_BLOCK };
    uint32_t high_words[BLOCKS];
    race.linear = linear;
    for (int64_t quad = 0; quad < BLOCKS / 4; quad++) {
        const nt_words words =
            nt_noise_words(race.noise, NT_PART_QUAD, first_block / 4 + (int32_t)quad);
        high_words[4 * quad] = words.x;
        high_words[4 * quad + 1] = words.y;
        high_words[4 * quad + 2] = words.z;
        high_words[4 * quad + 3] = words.w;
    }
    for (int32_t i = 0; i < BLOCKS; i++) {
        const float ceiling =
            nt_score_ceiling(&race, NT_MIN(bounds[i], high), nt_luck_ceiling(high_words[i]));
        ceilings[i] = bounds[i] >= low ? NT_MAX(ceiling, -FLT_MAX) : -INFINITY;
    }
}

NT_OUTLINE void nt_fill_ceilings(nt_work *work, const nt_race *race, nt_window window) {
    const float low = nt_key_value(window.low);
    const float high = nt_key_value(window.high);
    for (int32_t group = 0; group < work->groups; group += NT_CEILING_GROUPS) {
        const float *bounds = (const float *)&work->bounds[group];
        float *ceilings = (float *)&work->spare[group];
        uint32_t reaching = 0;
        for (int32_t i = 0; i < NT_CEILING_GROUPS; i++) {
            reaching |= nt_vec_at_least(nt_lanes_fold(&work->bounds[group + i]), nt_vec_splat(low));
        }
        if (!reaching) {
            for (int32_t i = 0; i < NT_CEILING_GROUPS * NT_BLOCK; i++) {
                ceilings[i] = -INFINITY;
            }
        } else if (race->linear) {
            nt_make_ceilings(*race, bounds, group * NT_BLOCK, low, high, ceilings, true);
        } else {
            nt_make_ceilings(*race, bounds, group * NT_BLOCK, low, high, ceilings, false);
        }
    }
}

/* Enters the block's tokens from the highest value down, until the rest have no chance. */
NT_OUTLINE nt_entrant nt_race_block(const nt_work *work, nt_view view, nt_window window,
                                    const nt_race *race, int32_t block, nt_entrant best) {
    nt_lanes lanes;
    uint32_t waiting = nt_open_block(work, view, window, block, &lanes);
    if (!waiting) {
        return best;
    }
    const nt_block_noise noise = nt_noise_of_block(race->noise, block);
    const float luck = -nt_log(noise.least);
    while (waiting) {
        nt_lanes_keep(&lanes, waiting);
        const float value = nt_vec_largest(nt_lanes_fold(&lanes));
        if (nt_score_ceiling(race, value, luck) < nt_ceiling_to_beat(best.score)) {
            break;
        }
        const uint32_t tied = nt_lanes_at_least(&lanes, value);
        NT_FOR_EACH_BIT(lane, tied) {
            const nt_entrant entrant = nt_enter(race, nt_lane_key(&lanes, block, lane), noise);
            best = nt_beats(entrant, best) ? entrant : best;
        }
        waiting &= ~tied;
    }
    return best;
}

NT_OUTLINE nt_key nt_run_race(nt_work *work, nt_view view, nt_window window, int32_t listed,
                              nt_draw draw) {
    const nt_race race = nt_row_race(&work->row, draw);
    if (listed > 0 && listed <= NT_LONGEST_RACED_LIST) {
        return nt_race_list(work, &race, listed);
    }
    nt_fill_ceilings(work, &race, window);
    const int32_t favourite = nt_largest_block(work->spare, work->groups);
    if (favourite < 0) {
        return 0;
    }
    nt_entrant best = nt_race_block(work, view, window, &race, favourite, nt_nobody());
    const int32_t blocks =
        nt_pick(work, work->spare, NT_MAX(nt_ceiling_to_beat(best.score), -FLT_MAX));
    for (int32_t i = 0; i < blocks; i++) {
        const int32_t block = work->picked[i];
        if (block != favourite &&
            *nt_value_at(work->spare, block) >= nt_ceiling_to_beat(best.score) &&
            nt_block_key(work, block) >= window.low) {
            best = nt_race_block(work, view, window, &race, block, best);
        }
    }
    return best.key;
}

#endif

/* The race. Each warp opens the block with its highest ceiling. If the best score so found leaves
 * other blocks a chance, a second round opens those. */
#ifndef NT_CUDA_RACE_CUH
#define NT_CUDA_RACE_CUH

#include "cuda/work.cuh"

/* A record that NT_BEST orders as nt_beats orders entrants. */
NT_INLINE nt_record nt_record_of(nt_entrant entrant) {
    const int64_t bits = __double_as_longlong(entrant.score + 0.0);
    const uint64_t order = (uint64_t)(bits ^ (bits >> 63 | INT64_MIN));
    return {entrant.key ? order : 0, entrant.key, ~nt_float_bits(entrant.noise), 0};
}

NT_INLINE double nt_record_score(nt_record record) {
    const int64_t order = (int64_t)record.first;
    return record.second ? __longlong_as_double(order ^ (~order >> 63 | INT64_MIN))
                         : -(double)INFINITY;
}

/* The ceilings of four blocks, as nt_order gives them; 0 for one that cannot reach the window. */
NT_INLINE void nt_quad_ceilings(const nt_work *work, const uint32_t *bounds, nt_window window,
                                const nt_race *race, int32_t local, uint32_t *quad) {
    const int32_t block = nt_global_block(local);
    nt_load_quad(work, bounds, local, quad);
    if (!nt_block_reaches(max(max(quad[0], quad[1]), max(quad[2], quad[3])), block, window)) {
        quad[0] = quad[1] = quad[2] = quad[3] = 0;
        return;
    }
    const nt_words words = nt_noise_words(race->noise, NT_PART_QUAD, block / NT_QUAD);
    NT_UNROLL
    for (int32_t i = 0; i < NT_QUAD; i++) {
        const float bound = fminf(nt_order_value(quad[i]), nt_key_value(window.high));
        const float ceiling = nt_score_ceiling(race, bound, nt_luck_ceiling(nt_word_of(words, i)));
        quad[i] =
            nt_block_reaches(quad[i], block + i, window) ? nt_order(fmaxf(ceiling, -FLT_MAX)) : 0;
    }
}

/* Queues the round's blocks whose ceiling is at least `to_beat`. `hopeful`: this thread has any. */
NT_INLINE int32_t nt_queue_contenders(nt_work *work, nt_view view, nt_window window,
                                      const nt_race *race, uint32_t to_beat, bool hopeful,
                                      int32_t base) {
    uint32_t chosen = 0;
    NT_NO_UNROLL
    for (int32_t index = 0; hopeful && index < NT_QUEUED_QUADS; index++) {
        const int32_t local = nt_quad_in_round(base, index);
        if (local < nt_local_blocks(work)) {
            uint32_t quad[NT_QUAD];
            nt_quad_ceilings(work, nt_bounds_of(work, view), window, race, local, quad);
            NT_UNROLL
            for (int32_t i = 0; i < NT_QUAD; i++) {
                chosen |= (uint32_t)(quad[i] >= to_beat) << (index * NT_QUAD + i);
            }
        }
    }
    return nt_queue_blocks(work, chosen);
}

NT_OUTLINE nt_key nt_second_round(nt_work *work, nt_view view, nt_window window, nt_draw draw,
                                  nt_record leader, bool hopeful) {
    const nt_race race = nt_row_race(&work->row, draw);
    nt_entrant best = {nt_record_score(leader), leader.second, nt_bits_float(~leader.tiebreak)};
    const uint32_t to_beat = nt_order(nt_ceiling_to_beat(best.score));
    NT_FOR_EACH_QUEUED(first, work,
                       nt_queue_contenders(work, view, window, &race, to_beat, hopeful, base)) {
        float values[NT_CHUNK];
        const nt_block_noise noise = nt_noise_of_block(race.noise, first / NT_BLOCK);
        const float luck = -nt_log(noise.least);
        uint32_t waiting = nt_open_chunk(work, view, window, first, values);
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            waiting &=
                nt_order(nt_score_ceiling(&race, values[i], luck)) >= to_beat ? ~0U : ~(1U << i);
        }
        while (waiting) {
            const nt_entrant entrant = nt_enter(&race, nt_take_key(values, first, &waiting), noise);
            best = nt_beats(entrant, best) ? entrant : best;
        }
    }
    return nt_crew_combine(work, nt_record_of(best), NT_BEST).second;
}

NT_OUTLINE nt_key nt_run_race(nt_work *work, nt_view view, nt_window window, int32_t listed,
                              nt_draw draw) {
    const nt_race race = nt_row_race(&work->row, draw);
    nt_key key = nt_team_rank() < listed ? work->list.keys[nt_team_rank()] : 0;
    uint32_t unopened = 0;
    if (!listed) {
        nt_leaders leaders = {0, 0, 0};
        NT_TEAM_FOR(index, nt_local_blocks(work) / NT_QUAD) {
            uint32_t quad[NT_QUAD];
            nt_quad_ceilings(work, nt_bounds_of(work, view), window, &race, index * NT_QUAD, quad);
            NT_UNROLL
            for (int32_t i = 0; i < NT_QUAD; i++) {
                nt_note_leader(&leaders, quad[i], nt_global_block(index * NT_QUAD) + i);
            }
        }
        key = nt_open_leader(work, view, window, leaders, &unopened);
    }
    nt_record mine = {0, 0, 0, 0};
    if (key) {
        mine = nt_record_of(
            nt_enter(&race, key, nt_noise_of_block(race.noise, nt_key_token(key) / NT_BLOCK)));
    }
    mine.most = unopened;
    /* Every team has the whole list. */
    const nt_record leader =
        nt_combine(&work->exchange, mine, NT_BEST, listed ? 1 : nt_crew_teams());
    const uint32_t to_beat = nt_order(nt_ceiling_to_beat(nt_record_score(leader)));
    return leader.most < to_beat
               ? leader.second
               : nt_second_round(work, view, window, draw, leader, unopened >= to_beat);
}

#endif

/* The workers' loop, and their remaining chores. */
#ifndef NT_CUDA_WORKERS_CUH
#define NT_CUDA_WORKERS_CUH

#include "cuda/shortlist.cuh"
#include "cuda/stream.cuh"

/* Each block adds up its share of the buckets, a lane for each block's count, and sends all the
 * sums. */
NT_INLINE void nt_merge_histograms(nt_work *work, int32_t worker) {
    const int32_t teams = nt_crew_teams();
    const int32_t team = worker & (teams - 1);
    const nt_histogram *theirs = (const nt_histogram *)nt_in_team(&work->own_histogram, team);
    NT_WORKERS_FOR(item, worker, NT_BUCKETS) {
        const int32_t bucket = (nt_crew_team() * NT_BUCKETS + item) >> nt_lowest_bit(teams);
        uint64_t measure = theirs->measures[bucket];
        uint32_t count = theirs->counts[bucket];
        NT_NO_UNROLL
        for (int32_t distance = 1; distance < teams; distance *= 2) {
            measure += __shfl_xor_sync(NT_ALL_LANES, measure, distance);
            count += __shfl_xor_sync(NT_ALL_LANES, count, distance);
        }
        nt_send_long(nt_mail.turn, &work->histogram.measures[bucket], team, measure);
        nt_send_word(nt_mail.turn, &work->histogram.counts[bucket], team, count);
    }
}

/* A division is long, so there is one copy of it, and the values rotate past that. */
NT_INLINE void nt_render_chunk(nt_rendering rendering, uint32_t inside, float *values) {
    const float blank = nt_rendered(rendering, -INFINITY);
    const bool as_they_are = !rendering.probabilities && rendering.softmax.temperature == 1.0F;
    NT_NO_UNROLL
    for (int32_t turn = 0; inside && !as_they_are && turn < NT_CHUNK; turn++) {
        const float rendered = inside >> turn & 1U ? nt_rendered(rendering, values[0]) : blank;
        NT_UNROLL
        for (int32_t i = 0; i < NT_CHUNK; i++) {
            values[i] = i + 1 < NT_CHUNK ? values[i + 1] : rendered;
        }
    }
    NT_UNROLL
    for (int32_t i = 0; i < NT_CHUNK; i++) {
        values[i] = inside >> i & 1U ? values[i] + 0.0F : blank;
    }
}

/* Writes the block's own part of a row of values or of a mask. Chunks with too low a bound are not
 * read. */
template <int DTYPE> NT_INLINE void nt_write(const nt_work *work, int32_t worker) {
    const nt_orders *orders = &work->orders;

    NT_WORKERS_FOR(index, worker, nt_local_blocks(work) * NT_BLOCK_CHUNKS) {
        const int32_t block = nt_global_block(index >> 2);
        const int32_t first = block * NT_BLOCK + (index & 3) * NT_CHUNK;
        const uint32_t bound = nt_bounds_of(work, orders->view)[index >> 2 >> work->layout.shift];
        float values[NT_CHUNK] = {0.0F};
        uint32_t inside = 0;
        if (bound >= nt_bound_to_reach(orders->window, block)) {
            inside = nt_open_chunk<DTYPE>(work, orders->view, orders->window, first, values);
        }
        if (orders->output_dtype == NEXTOK_U32) {
            if (block * NT_BLOCK < work->row.vocab) {
                ((uint8_t *)orders->output)[first >> 3] = (uint8_t)inside;
            }
            continue;
        }
        nt_render_chunk(orders->rendering, inside, values);
        NT_WITH_DTYPE(orders->output_dtype, nt_store_values, orders->output, work->row.vocab, first,
                      values);
    }
}

NT_INLINE nt_rule nt_rule_of(nt_chore chore) {
    switch (chore) {
    case NT_CHORE_FIND_LEADERS:
        return NT_MAX_FIRST;
    case NT_CHORE_RACE_LEADERS:
    case NT_CHORE_RACE_CONTENDERS:
        return NT_BEST_ENTRANT;
    case NT_CHORE_SUM:
        return NT_ADD_FIRST;
    case NT_CHORE_FIND_ENDS:
    case NT_CHORE_HISTOGRAM:
        return NT_MAX_BOTH;
    default:
        return NT_MAX_MOST;
    }
}

/* The thread's number among the workers. Each chore reads it anew: otherwise the compiler would
 * hoist all of their set-up out of the loop, and keep it in registers that they need. */
NT_INLINE int32_t nt_worker(void) {
    int32_t worker;
    asm volatile("{ .reg .u32 t; mov.u32 t, %%tid.x; sub.s32 %0, t, %1; }"
                 : "=r"(worker)
                 : "n"(NT_TEAM_SIZE));
    __builtin_assume(worker >= 0 && worker < NT_WORKERS);
    return worker;
}

/* The chores that a usual step does not need. */
template <int DTYPE>
NT_INLINE void nt_do_rare_chore(nt_work *work, nt_chore chore, uint32_t unopened) {
    if (chore > NT_CHORE_GATHER) {
        const nt_record mine = nt_scan<DTYPE>(work, nt_worker(), chore, unopened);
        nt_hand_in(work, nt_worker(), mine, nt_rule_of(work->orders.chore));
    } else if (chore == NT_CHORE_GUESS) {
        uint32_t turn = nt_mail.turn;
        nt_guess(work, nt_worker(),
                 work->orders.count <= NT_FEW_GROUPS / 2 ? NT_FEW_GROUPS : NT_MAX_GROUPS, &turn);
        nt_end_listing(work, nt_worker(), turn, 0);
    } else if (chore == NT_CHORE_GATHER) {
        uint32_t turn = nt_mail.turn;
        const int32_t count = nt_list_window<DTYPE>(work, nt_worker(), &turn);
        nt_end_listing(work, nt_worker(), turn, count);
    } else if (chore == NT_CHORE_REPAIR) {
        nt_repair_bounds(work, nt_worker());
    } else if (chore == NT_CHORE_RAISE) {
        nt_raise_bounds(work, nt_worker());
    } else if (chore == NT_CHORE_MERGE_HISTOGRAMS) {
        nt_merge_histograms(work, nt_worker());
    } else {
        nt_write<DTYPE>(work, nt_worker());
    }
}

/* Every chore is inline: calls would split the registers between caller and callee. */
template <int DTYPE> NT_INLINE void nt_serve(nt_work *work) {
    nt_leaders top = {}; /* cleared after other chores, so that it takes none of their registers */
    for (;;) {
        NT_WAIT(NT_BARRIER_ORDERED, NT_THREADS);
        const nt_chore chore = work->orders.chore;
        if (chore == NT_CHORE_STREAM) {
            const int32_t worker = nt_worker();
            nt_hand_in(work, worker, nt_stream<DTYPE>(work, worker), NT_MAX_MOST);
            top = {};
        } else if (chore == NT_CHORE_RACE_LEADERS) {
            const int32_t worker = nt_worker();
            nt_hand_in(work, worker, nt_race_leaders<DTYPE>(work, worker, &top), NT_BEST_ENTRANT);
        } else if (chore == NT_CHORE_SHORTLIST) {
            nt_shortlist<DTYPE>(work, nt_worker());
            top = {};
        } else if (chore == NT_CHORE_FIND_LEADERS) {
            const int32_t worker = nt_worker();
            nt_hand_in(work, worker, nt_find_leaders<DTYPE>(work, worker), NT_MAX_FIRST);
            top = {};
        } else if (chore == NT_CHORE_LEAVE) {
            return;
        } else {
            nt_do_rare_chore<DTYPE>(work, chore,
                                    max(max(top.orders[0], top.orders[1]), top.orders[2]));
            top = {};
        }
        __syncwarp();
        NT_ARRIVE(NT_BARRIER_DONE);
    }
}

#endif

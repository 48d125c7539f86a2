/* Typical sampling keeps the tokens whose surprise is nearest the entropy, up to a share of the
 * mass. */
#ifndef NT_SAMPLERS_TYPICAL_H
#define NT_SAMPLERS_TYPICAL_H

#include "samplers/top_p.h"

/* How many of the list's first `count` entries have a key of at least `low`. For one thread. */
NT_INLINE int32_t nt_list_search(const nt_list *list, int32_t count, nt_key low) {
    int32_t reaching = 0;
    while (reaching < count) {
        const int32_t middle = (reaching + count) / 2;
        if (list->keys[middle] >= low) {
            reaching = middle + 1;
        } else {
            count = middle;
        }
    }
    return reaching;
}

/* The measure of a band of the weighed list, which has `total` in all. For one thread. */
NT_INLINE uint64_t nt_measure_in_list(const nt_list *list, int32_t count, uint64_t total,
                                      nt_window band) {
    const int32_t start = nt_list_search(list, count, band.high + 1);
    const int32_t end = nt_list_search(list, count, band.low);
    return end > start ? (end < count ? list->before[end] : total) - list->before[start] : 0;
}

/* Each thread of the group tries one reach at a time. */
NT_INLINE uint32_t nt_reach_in_list(nt_work *work, nt_kept kept, double centre, nt_measure measure,
                                    uint64_t goal) {
    const uint64_t total = nt_weigh_list(&work->list, kept.listed, measure);
    nt_group_sync();
    uint32_t least = 0;
    for (uint32_t most = NT_LONGEST_REACH; least < most;) {
        const uint32_t step = (most - least) / (NT_GROUP_SIZE + 1) + 1;
        const uint32_t mine = least + (uint32_t)(nt_group_rank() + 1) * step - 1;
        const int32_t failed = nt_group_first(
            mine >= most || nt_measure_in_list(&work->list, kept.listed, total,
                                               nt_band(kept.window, centre, mine)) >= goal);
        least += (uint32_t)failed * step;
        most = failed < NT_GROUP_SIZE ? NT_MIN(least + step - 1, most) : most;
    }
    return least;
}

/* The first histogram tells apart only the reaches of these eight binades below the longest. */
#define NT_LIKELY_REACHES ((8U << 23) - 1)

/* Radix selection among the tokens' reaches. After the first pass, only the few tokens between two
 * bands are binned. */
NT_INLINE uint32_t nt_reach_by_radix(nt_work *work, nt_kept kept, double centre, nt_measure measure,
                                     uint64_t goal) {
    nt_binning binning = nt_binning_by_key(kept.window);
    binning.by_reach = true;
    binning.centre = nt_centre_at(centre);
    const nt_key last = nt_weighty_window(kept.window, measure).low;
    const uint32_t upwards = nt_reach_of(binning.centre, nt_key_value(kept.first));
    const uint32_t downwards = nt_reach_of(binning.centre, nt_key_value(last));
    uint32_t most = NT_MAX(upwards, downwards);
    uint32_t least = 0;
    for (uint32_t start = most - NT_MIN(most, NT_LIKELY_REACHES);; start = least) {
        binning.start = start;
        binning.shift = nt_bucket_shift(most - start);
        nt_fill_histogram(work, kept.view, nt_band(kept.window, centre, most), measure, &binning);
        const int32_t bucket = nt_choose_bucket(&work->histogram, measure, goal);
        if (bucket < 0) {
            return NT_LONGEST_REACH;
        }
        most = NT_MIN(most, start + ((uint32_t)(bucket + 1) << binning.shift) - 1);
        if (bucket > 0) {
            least = start + ((uint32_t)bucket << binning.shift);
            binning.hole = nt_band(kept.window, centre, least - 1);
            goal -= work->histogram.before_chosen;
        }
        if (least == most || work->histogram.counts[bucket] == 1) {
            return most;
        }
    }
}

/* A reach whose band has the same tokens as the narrowest that has `goal` of the measure. */
NT_OUTLINE uint32_t nt_find_reach(nt_work *work, nt_kept kept, double centre, nt_measure measure,
                                  uint64_t goal) {
    return kept.listed ? nt_reach_in_list(work, kept, centre, measure, goal)
                       : nt_reach_by_radix(work, kept, centre, measure, goal);
}

/* A band that holds a prefix with enough mass will do, so no token below that band is kept. If
 * there is such a prefix among the leading tokens, this drops the rest, and lists what is left. */
NT_INLINE nt_kept nt_drop_atypical(nt_work *work, nt_kept kept, double centre, nt_measure mass,
                                   uint64_t goal) {
    nt_kept prefix = kept;
    if (kept.listed ||
        goal >> NT_MASS_BITS >= NT_LONGEST_GUESS) { /* no token outweighs the first */
        return kept;
    }
    for (int32_t guess = NT_NUCLEUS_GUESS; !nt_try_keeping(work, &prefix, mass, goal, guess);) {
        if (guess == NT_LONGEST_GUESS) {
            return kept;
        }
        guess = NT_LONGEST_GUESS;
    }
    const nt_key last = nt_keep_enough(work, kept, prefix).window.low;
    const double lowest = NT_MIN((double)nt_key_value(last), 2.0 * centre - (double)mass.top);
    const double rounding = (fabs(lowest) + fabs(centre)) * 0x1p-20 + (double)FLT_MIN;
    kept = nt_keep_at_least(work, kept, lowest - rounding);
    const int32_t count = nt_gather(work, kept.view, kept.window);
    nt_keep_listed(work, &kept, count <= NT_LIST_CAPACITY ? count : 0);
    return kept;
}

NT_OUTLINE nt_kept nt_cut_typical_p(nt_work *work, nt_kept kept) {
    const nt_extras *extras = nt_extras_of(work);
    const nt_measure mass =
        nt_kept_mass(work, &kept, work->row.state.rules.sampling.cut_temperature);
    const uint64_t moment = nt_total(work, kept, nt_moment_measure(mass));
    const uint64_t total = nt_total(work, kept, mass);
    const double centre = nt_expected_value(mass, total, moment);
    const uint64_t goal = nt_top_p_goal_for(extras->typical_p, total);
    kept = nt_drop_atypical(work, kept, centre, mass, goal);
    uint32_t reach = nt_find_reach(work, kept, centre, mass, goal);
    if (extras->min_keep > 1) {
        const uint32_t by_count =
            nt_find_reach(work, kept, centre, nt_count_measure(), (uint64_t)extras->min_keep);
        reach = NT_MAX(reach, by_count);
    }
    const nt_window band = nt_band(kept.window, centre, reach);
    nt_keep_down_to(work, &kept, band.low);
    return nt_keep_from(work, kept, band.high);
}

#endif

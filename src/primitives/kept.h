/* The kept set, and how its end is moved to a given key, count or mass. */
#ifndef NT_PRIMITIVES_KEPT_H
#define NT_PRIMITIVES_KEPT_H

#include "primitives/backend.h"

NT_INLINE nt_kept nt_keep_all(const nt_work *work, nt_view view) {
    const nt_kept kept = {nt_live_window(&work->row), 0, view, 0};
    return kept;
}

/* How many leading tokens to look among for `count`. Penalties tend to hit just those, which the
 * summary cannot know. */
NT_INLINE int32_t nt_guess_for(const nt_row *row, nt_view view, int32_t count) {
    return (view & NT_VIEW_BANS) && row->touched ? count + count / 4 + 24 : count;
}

/* Whether the row has to be tried again in the infinite view. */
NT_INLINE bool nt_found_infinite(const nt_work *work, nt_view view) {
    return nt_next_view(view, nt_found(work), true) != view;
}

NT_OUTLINE void nt_summarise_afresh(nt_work *work, nt_view view, nt_wish wish) {
    nt_summarise(work, view, wish);
}

/* False if the window is empty. */
NT_INLINE bool nt_find_first(nt_work *work, nt_kept *kept) {
    if (!kept->first) {
        kept->first = nt_first(work, kept->view, kept->window);
    }
    return kept->first != 0;
}

/* How many of the list's first `count` entries have a key of at least `low`. */
NT_INLINE int32_t nt_list_down_to(const nt_list *list, int32_t count, nt_key low) {
    int32_t result = 0;
    NT_NO_UNROLL
    for (int32_t base = 0; base < count; base += NT_GROUP_SIZE) {
        const int32_t i = base + nt_group_rank();
        result += nt_group_count(i < count && list->keys[i] >= low);
    }
    return result;
}

/* Fills list->before and returns the total. */
NT_OUTLINE uint64_t nt_weigh_list(nt_list *list, int32_t count, nt_measure measure) {
    uint64_t total = 0;
    NT_NO_UNROLL
    for (int32_t base = 0; base < count; base += NT_GROUP_SIZE) {
        const int32_t i = base + nt_group_rank();
        const uint64_t mine = i < count ? nt_measure_of(measure, nt_key_value(list->keys[i])) : 0;
        uint64_t added = 0;
        const uint64_t before = total + nt_group_prefix(mine, &added);
        if (i < count) {
            list->before[i] = before;
        }
        total += added;
    }
    return total;
}

/* How many entries of a weighed list have less than `goal` before them. */
NT_INLINE int32_t nt_list_reaching(const nt_list *list, int32_t count, uint64_t goal) {
    int32_t result = 0;
    NT_NO_UNROLL
    for (int32_t base = 0; base < count; base += NT_GROUP_SIZE) {
        const int32_t i = base + nt_group_rank();
        result += nt_group_count(i < count && list->before[i] < goal);
    }
    return result;
}

/* Keeps the list's first `count` entries, which start the window. */
NT_INLINE void nt_keep_listed(const nt_work *work, nt_kept *kept, int32_t count) {
    kept->listed = count;
    if (count > 0) {
        kept->first = work->list.keys[0];
        kept->window.low = work->list.keys[count - 1];
    }
}

/* Drops what ranks after `low`, which does not rank before the first token. */
NT_INLINE void nt_keep_down_to(const nt_work *work, nt_kept *kept, nt_key low) {
    kept->window = nt_window_down_to(kept->window, low);
    kept->listed = nt_list_down_to(&work->list, kept->listed, low);
}

NT_INLINE uint64_t nt_bucket_measure(const nt_histogram *histogram, nt_measure measure,
                                     int32_t bucket) {
    return measure.kind == NT_COUNT ? histogram->counts[bucket] : histogram->measures[bucket];
}

/* Finds the bucket in which the running measure reaches `goal`; -1 if it never does. Each thread
 * takes a run of buckets, and sums it from a place of its own, which spares a GPU bank conflicts.
 */
NT_INLINE int32_t nt_choose_bucket(nt_histogram *histogram, nt_measure measure, uint64_t goal) {
    const int32_t run = NT_BUCKETS / NT_GROUP_SIZE;
    int32_t bucket = nt_group_rank() * run;
    uint64_t mine = 0;
    for (int32_t i = 0; i < run; i++) {
        mine += nt_bucket_measure(histogram, measure, bucket + ((i + nt_group_rank()) & (run - 1)));
    }
    uint64_t total = 0;
    uint64_t before = nt_group_prefix(mine, &total);
    if (before < goal && before + mine >= goal) {
        for (; before + nt_bucket_measure(histogram, measure, bucket) < goal; bucket++) {
            before += nt_bucket_measure(histogram, measure, bucket);
        }
        histogram->chosen = bucket;
        histogram->before_chosen = before;
    }
    nt_group_sync();
    return total < goal ? -1 : histogram->chosen;
}

/* The key at which the window's running measure reaches `goal`, or 0 if it never does. This is
 * radix selection: each pass narrows the keys 512-fold or more, until the rest fits the list. */
NT_OUTLINE nt_key nt_select_by_radix(nt_work *work, nt_view view, nt_window window,
                                     nt_measure measure, uint64_t goal) {
    window = nt_weighty_window(window, measure);
    for (uint32_t size = UINT32_MAX; size > NT_LIST_CAPACITY;) {
        const nt_binning binning = nt_binning_by_key(window);
        const nt_window seen = nt_fill_histogram(work, view, window, measure, &binning);
        const int32_t bucket = nt_choose_bucket(&work->histogram, measure, goal);
        if (bucket < 0) {
            return 0;
        }
        const nt_key high = window.high - ((nt_key)bucket << binning.shift);
        const nt_key span = ((nt_key)1 << binning.shift) - 1;
        window.low = high - seen.low > span ? high - span : seen.low;
        window.high = NT_MIN(high, seen.high);
        goal -= work->histogram.before_chosen;
        size = work->histogram.counts[bucket];
    }
    const int32_t count = nt_gather(work, view, window);
    nt_weigh_list(&work->list, count, measure);
    return work->list.keys[nt_list_reaching(&work->list, count, goal) - 1];
}

/* How many of the list's first `count` entries it takes to reach `goal`, or 0 if they fall short.
 */
NT_INLINE int32_t nt_select_in_list(nt_list *list, int32_t count, nt_measure measure,
                                    uint64_t goal) {
    if (measure.kind == NT_COUNT) {
        return goal <= (uint64_t)count ? (int32_t)goal : 0;
    }
    return nt_weigh_list(list, count, measure) < goal ? 0 : nt_list_reaching(list, count, goal);
}

/* What a guess finds is likely to fit the list up to here. */
#define NT_LONGEST_GUESS (NT_LIST_CAPACITY * 3 / 4)

/* Keeps the tokens that have less than `goal` before them, in a window that is not listed, if they
 * are among its first `guess` tokens or so. False if they are not. */
NT_INLINE bool nt_try_keeping(nt_work *work, nt_kept *kept, nt_measure measure, uint64_t goal,
                              int32_t guess) {
    const nt_window leading =
        nt_window_down_to(kept->window, nt_guess_floor(work, kept->view, guess));
    const bool whole = leading.low == kept->window.low;
    const int32_t count =
        guess <= NT_LONGEST_GUESS ? nt_gather(work, kept->view, leading) : INT32_MAX;
    if (NT_RARELY(count > NT_LIST_CAPACITY)) {
        const nt_key last = nt_select_by_radix(work, kept->view, leading, measure, goal);
        kept->window = nt_window_down_to(kept->window, last);
        return last || whole;
    }
    const int32_t reached = nt_select_in_list(&work->list, count, measure, goal);
    if (reached || whole) {
        nt_keep_listed(work, kept, reached ? reached : count);
    }
    return reached || whole;
}

NT_INLINE int32_t nt_wider_guess(int32_t guess) {
    return NT_MIN(guess, NEXTOK_MAX_VOCAB) * 8;
}

/* The same, widening the guess until it will do. */
NT_OUTLINE nt_kept nt_keep_until(nt_work *work, nt_kept kept, nt_measure measure, uint64_t goal,
                                 int32_t guess) {
    while (!nt_try_keeping(work, &kept, measure, goal, guess)) {
        guess = nt_wider_guess(guess);
    }
    return kept;
}

/* Keeps the first `count` tokens. If they fit the list, they end up listed. */
NT_OUTLINE nt_kept nt_keep_count(nt_work *work, nt_kept kept, int32_t count) {
    if (NT_RARELY(kept.listed)) {
        nt_keep_listed(work, &kept, NT_MIN(kept.listed, count));
        return kept;
    }
    const int32_t guess = nt_guess_for(&work->row, kept.view, count);
    if (NT_RARELY(!nt_try_keeping(work, &kept, nt_count_measure(), (uint64_t)count, guess))) {
        kept =
            nt_keep_until(work, kept, nt_count_measure(), (uint64_t)count, nt_wider_guess(guess));
    }
    if (NT_RARELY(!kept.listed && count <= NT_LIST_CAPACITY)) {
        nt_keep_listed(work, &kept, nt_gather(work, kept.view, kept.window));
    }
    return kept;
}

/* The next two need the first token. */
NT_INLINE nt_measure nt_kept_mass(const nt_work *work, const nt_kept *kept, float temperature) {
    return nt_mass_measure(work->row.linear, nt_key_value(kept->first), temperature);
}

/* Weighs the list too, if the window is listed. */
NT_INLINE uint64_t nt_kept_sum(nt_work *work, const nt_kept *kept, nt_measure measure) {
    return kept->listed ? nt_weigh_list(&work->list, kept->listed, measure)
                        : nt_sum(work, kept->view, kept->window, measure);
}

NT_INLINE nt_softmax nt_kept_softmax(nt_work *work, const nt_kept *kept, float temperature) {
    nt_softmax softmax = {nt_kept_mass(work, kept, temperature), temperature, 0.0F};
    softmax.total = (float)nt_kept_sum(work, kept, softmax.mass);
    return softmax;
}

#endif

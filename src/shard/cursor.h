/* A cursor goes through a long window of a rank's tokens in order, a list at a time. */
#ifndef NT_SHARD_CURSOR_H
#define NT_SHARD_CURSOR_H

#include "shard/part.h"

typedef struct nt_cursor {
    nt_window rest;
    nt_span left; /* the positions of the tokens in `rest` */
    nt_key reach; /* how far down the next list probably extends; 0 if that is not known */
} nt_cursor;

/* The window down to the body's `count`-th token in it, or all of it if the body has fewer. */
NT_INLINE nt_window nt_through_body_token(nt_part *part, nt_window window, int32_t count) {
    const nt_key last =
        nt_has_body(part) ? nt_select_by_radix(part->work, part->view, nt_body_window(part, window),
                                               nt_count_measure(), (uint64_t)count)
                          : 0;
    return nt_window_down_to(window, nt_global_key(part, last));
}

NT_INLINE void nt_move_past(nt_cursor *cursor, nt_window passed, int32_t count) {
    cursor->rest.high = passed.low - 1;
    cursor->left.begin += count;
}

/* Skips to just before the token at `position`, if that is more than a list away. */
NT_INLINE void nt_approach(nt_part *part, nt_cursor *cursor, int32_t position) {
    if (position - cursor->left.begin >= NT_LIST_CAPACITY) {
        const int32_t of_body = position - cursor->left.begin - part->head_count;
        const nt_window skipped = nt_through_body_token(part, cursor->rest, of_body);
        nt_move_past(cursor, skipped,
                     of_body + (int32_t)nt_head_sum(part, skipped, nt_count_measure()));
    }
}

/* Lists and passes some of the next tokens, and returns how many; 0 only if there are none.
 * Selecting a list's end takes several passes, so it first tries as dense a run as the last. */
NT_OUTLINE int32_t nt_list_next(nt_part *part, nt_cursor *cursor) {
    const bool fits = cursor->left.end - cursor->left.begin <= NT_LIST_CAPACITY;
    const nt_key guess = cursor->rest.high - NT_MIN(cursor->reach, cursor->rest.high);
    nt_window run = nt_window_down_to(cursor->rest, fits ? 0 : guess);
    int32_t count = fits || cursor->reach ? nt_part_gather(part, run) : 0;
    if (count == 0 || count > NT_LIST_CAPACITY) {
        run = nt_through_body_token(part, cursor->rest, NT_LIST_CAPACITY - part->head_count);
        count = nt_part_gather(part, run);
    }
    const nt_key spacing = (run.high - run.low) / (nt_key)NT_MAX(count, 1) + 1;
    cursor->reach = NT_MIN(spacing, UINT64_MAX / NT_LIST_CAPACITY) * (NT_LIST_CAPACITY * 3 / 4);
    nt_move_past(cursor, run, count);
    return count;
}

#endif

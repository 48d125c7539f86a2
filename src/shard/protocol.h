/* What the ranks send each other, and which requests a number of rounds can serve. docs/shards.md
 * explains the protocol. Keys in messages have global ids. */
#ifndef NT_SHARD_PROTOCOL_H
#define NT_SHARD_PROTOCOL_H

#include "core/job.h"

/* A request whose cuts stay within this many leading tokens is decided from lists of them. */
#define NT_LONGEST_OFFER 256

/* Any other is decided from *records*: the tokens that outscore all that rank before them. The
 * winner under any prefix is its last record. There are about ln(vocab), whatever the logits; a
 * draw that needs more than this many fails, which by chance happens to fewer than one in 10^11. */
#define NT_MOST_RECORDS 48

/* ---- Which requests ---- */

/* How many leading tokens a request's cuts stay within, or 0 if they are too many to offer. */
NT_INLINE int32_t nt_offered_count(const nt_rules *rules) {
    const uint64_t plan = rules->sampling.shaped ? rules->shaping.cuts : rules->sampling.cuts;
    if (NT_LEADING_CUT(plan) == NT_TOP_H) {
        return NT_TOP_H_TOKENS;
    }
    const int32_t top_k = rules->sampling.top_k;
    return NT_LEADING_CUT(plan) == NT_TOP_K && top_k <= NT_LONGEST_OFFER ? top_k : 0;
}

/* Whether top-p takes its share of what top-k leaves. */
NT_INLINE bool nt_top_p_follows_k(nt_plan plan) {
    while (plan && NT_PLAN_STEP(plan) != NT_TOP_K) {
        plan = NT_PLAN_REST(plan);
    }
    return nt_plan_has(plan, NT_TOP_P);
}

/* The all-gathers that a draw takes; 0 if no number will do. */
NT_INLINE int32_t nt_collectives_needed(const nt_rules *rules) {
    const nt_sampling *sampling = &rules->sampling;
    if (sampling->shaped) {
        return nt_offered_count(rules) && rules->shaping.steering != NT_ADAPTIVE_P ? 1 : 0;
    }
    if (sampling->greedy || nt_offered_count(rules) || !sampling->cuts ||
        sampling->cuts == NT_MIN_P) {
        return 1;
    }
    return nt_top_p_follows_k(sampling->cuts) ? 4 : 2;
}

NT_INLINE bool nt_wants_probabilities(nt_form form) {
    return form.task == NT_PROCESS && form.stage == NEXTOK_STAGE_PROBABILITIES;
}

/* ---- Layout ---- */

#define NT_WORD_HALVES 2
#define NT_LONG_HALVES 4

/* NT_OFFER and NT_REPORT begin with a header, and a list of entries follows it. */
enum {
    NT_AT_FIRST = 0,                            /* the rank's first key in its view, or 0 */
    NT_AT_START = NT_AT_FIRST + NT_LONG_HALVES, /* its first column */
    NT_AT_CHECK = NT_AT_START + NT_WORD_HALVES, /* a hash of its slot; 0 if the row does not run */
    NT_AT_VIEW = NT_AT_CHECK + NT_WORD_HALVES,  /* the view; above it, NT_*_SHIFT's flags */
    NT_AT_COUNT,                                /* of entries */
    NT_HEADER_HALVES
};

/* The flags that a rank met with stop tokens banned, and after it gave up on that. */
#define NT_EARLY_SHIFT 8
#define NT_LATE_SHIFT 10

/* NT_REPORT ends with these. */
enum {
    NT_AT_MASS = 0,
    NT_AT_MOMENT = NT_AT_MASS + NT_LONG_HALVES,
    NT_AT_BEFORE = NT_AT_MOMENT + NT_LONG_HALVES,
    NT_AT_KEPT = NT_AT_BEFORE + NT_WORD_HALVES,
    NT_SUMS_HALVES = NT_AT_KEPT + NT_WORD_HALVES
};

/* The logit travels with each entry only where no later round can carry it. */
NT_INLINE bool nt_entries_have_logits(const nt_sharding *sharding, nt_round_name round) {
    return round == NT_OFFER && sharding->needs_logit && !sharding->weighs;
}

/* An entry is a value, a column, and perhaps a logit. */
NT_INLINE int32_t nt_entry_at(const nt_sharding *sharding, nt_round_name round, int32_t index) {
    return NT_HEADER_HALVES +
           index * (NT_WORD_HALVES + sharding->count_halves +
                    (nt_entries_have_logits(sharding, round) ? NT_WORD_HALVES : 0));
}

/* NT_WEIGH has the total mass, and for each record the mass and the count before it, and its logit.
 */
NT_INLINE int32_t nt_weighing_at(const nt_sharding *sharding, int32_t record) {
    return NT_LONG_HALVES + record * (NT_LONG_HALVES + sharding->count_halves +
                                      (sharding->needs_logit ? NT_WORD_HALVES : 0));
}

/* A radix selection finds a value's 32 bits in four rounds, from a histogram at each message's end.
 */
NT_INLINE int32_t nt_digit_bits(nt_round_name round) {
    return round == NT_OFFER ? 9 : round == NT_LAST_COUNT ? 7 : 8;
}

NT_INLINE int32_t nt_bucket_halves(const nt_sharding *sharding, nt_round_name round) {
    return round >= NT_FIRST_MASS ? NT_LONG_HALVES : sharding->count_halves;
}

NT_INLINE int32_t nt_histogram_halves(const nt_sharding *sharding, nt_round_name round) {
    return sharding->selects ? nt_bucket_halves(sharding, round) << nt_digit_bits(round) : 0;
}

/* `listed` is the most entries that NT_OFFER or NT_REPORT has to hold. */
NT_INLINE int32_t nt_message_length(const nt_sharding *sharding, nt_round_name round,
                                    int32_t listed) {
    const int32_t histogram = nt_histogram_halves(sharding, round);
    if (round == NT_OFFER) {
        const int32_t raced =
            listed ? nt_entry_at(sharding, round, NT_MOST_RECORDS) + histogram : 0;
        return NT_MAX(nt_entry_at(sharding, round, listed), raced);
    }
    if (round == NT_WEIGH) {
        return nt_weighing_at(sharding, NT_MOST_RECORDS) + histogram;
    }
    if (round == NT_REPORT) {
        return nt_entry_at(sharding, round, listed) + NT_SUMS_HALVES;
    }
    return histogram + (round == NT_LAST_COUNT ? NT_LONG_HALVES : 0); /* the mass above the range */
}

/* ---- What a row keeps between rounds ---- */

/* A radix selection. The value that it looks for is among the 2^bits from `high` down. */
typedef struct nt_search {
    uint64_t goal; /* how much of their measure it takes to reach it; 0: there is no search */
    uint32_t high; /* as nt_order gives it */
    int32_t bits;
} nt_search;

/* Every thread has a copy. All ranks have the same, but that an end of `kept` inside a run of equal
 * values is only right for the rank's own tokens. */
typedef struct nt_findings {
    nt_key first; /* of those kept; 0 if nothing can be drawn */
    nt_key chosen;
    nt_window kept;
    nt_search search;
    uint64_t total; /* that top-p takes its share of */
    nt_view view;
    uint32_t status;
    int32_t records;
    float logit; /* the chosen token's */
    float temperature;
    float next_feedback;
} nt_findings;

typedef struct nt_progress {
    nt_findings findings;
    nt_key records[NT_MOST_RECORDS];       /* from the best score on, which is the lowest key */
    uint64_t mass_before[NT_MOST_RECORDS]; /* UINT64_MAX if top-k drops the record */
    float logits[NT_MOST_RECORDS];
    nt_key head[NT_ROW_ALIGNMENT]; /* see shard/part.h */
} nt_progress;

#endif

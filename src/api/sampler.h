/* The sampler object. */
#ifndef NT_API_SAMPLER_H
#define NT_API_SAMPLER_H

#include "api/bind.h"

/* See api/ledger.h. */
typedef struct nt_ledger_entry {
    nextok_params *params; /* NULL if stopped. A list that the device holds whole is NULL here */
    nextok_params *prepared;
    char *annex; /* on the device */
    bool uses_annex;
    bool prepared_uses_annex;
    bool named; /* false between calls; finds a slot that one call names twice */
} nt_ledger_entry;

/* See api/shard.h. */
typedef struct nt_shard {
    nextok_shard given; /* no ranks unless the sampler is a shard */
    char *memory;       /* on the device */
    uint64_t entropy;   /* rank 0's, from which seeds are made */
    uint64_t seeds_made;
    int32_t count_halves;
    int32_t pivots[NT_SEARCHES];
} nt_shard;

struct nextok_sampler {
    nt_runtime runtime;
    nt_slots slots; /* on the device */
    int32_t vocab;
    int32_t fallback_token;
    int32_t max_logit_bias;
    int32_t max_stop_tokens;
    int32_t max_sequence_tokens;
    size_t params_size; /* the caller's */
    size_t request_size;
    nt_shard shard;
    nt_ledger_entry entries[];
};

static inline bool nt_is_shard(const nextok_sampler *sampler) {
    return sampler->shard.given.ranks > 0;
}

/* Refuses a slot that is out of range or, with `running`, not started. */
nextok_error nt_check_slot(const nextok_sampler *sampler, const char *name, int64_t slot,
                           bool running);

/* Marks a slot as named by the current call, unless it already is. The caller clears the marks. */
nextok_error nt_name_slot(nextok_sampler *sampler, const char *name, int64_t slot);

/* Refuses an entry of a token array that is past the vocabulary. */
static inline nextok_error nt_check_id(const char *name, int64_t id, int32_t vocab) {
    if (id >= vocab) {
        return NT_REFUSE("%s holds token %" PRId64 ", but ids must be below the vocab_size, %d",
                         name, id, vocab);
    }
    return NEXTOK_OK;
}

#endif

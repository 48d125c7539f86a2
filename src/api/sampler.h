/* The sampler object. */
#ifndef NT_API_SAMPLER_H
#define NT_API_SAMPLER_H

#include "api/bind.h"
#include "api/params.h"

/* What a slot's memory is laid out for. */
typedef struct nt_room {
    int32_t history;
    int32_t biases;
    int32_t stops;
    int32_t sequences;
    bool sequence;
} nt_room;

/* See api/storage.h. */
typedef struct nt_storage {
    char *memory; /* on the device; NULL for the slot's part of the sampler's own allocation */
    nt_room room;
} nt_storage;

/* Which of a shard's calls have to gather the logits for a request's sake. */
typedef enum nt_gathering {
    NT_NEVER_GATHERS,
    NT_GATHERS_TO_VERIFY,
    NT_ALWAYS_GATHERS,
    NT_GATHERINGS
} nt_gathering;

/* What the host knows of a request. See api/records.h, and api/growth.h for the lengths. */
typedef struct nt_request_record {
    nextok_params
        *params; /* NULL if there is none. A list that the device holds whole is NULL here */
    nt_room needs;
    nt_storage storage;
    int64_t prompt_held; /* at most */
    int64_t output_held; /* at most, when the sampler's clock read `stamp` */
    uint64_t stamp;
    nt_gathering gathering;
    nt_slot_kinds kinds; /* each 0 or 1 */
} nt_request_record;

typedef struct nt_slot_entry {
    nt_request_record running;
    nt_request_record *prepared; /* NULL between calls */
    uint8_t uses;                /* 0 between calls; finds a slot that one call names twice */
} nt_slot_entry;

/* Host memory that the device writes. */
typedef struct nt_mailbox {
    nt_failures failures;
    uint64_t lengths[];
} nt_mailbox;

/* See api/shard.h. */
typedef struct nt_shard {
    nextok_shard given; /* no ranks unless the sampler is a shard */
    int32_t starts[NEXTOK_MAX_RANKS + 1];
    int32_t widest; /* the most tokens that a rank has */
    bool has_cpu_rank;
    char *memory; /* on the device: the rows' findings, the outbox, and then the inbox */
    size_t outbox_at, outbox_size;
    struct nt_staged_rows *staged; /* the latest, or NULL */
    uint64_t entropy;              /* rank 0's, from which seeds are made */
    uint64_t seeds_made;
    int32_t slots_that_gather[NT_GATHERINGS]; /* the first entry means nothing */
} nt_shard;

struct nextok_sampler {
    nt_runtime runtime;
    nt_slots slots; /* on the device */
    nt_limits limits;
    int32_t fallback_token;
    bool takes_failures_on;
    nt_room own_room;  /* of each slot's part of the sampler's allocation */
    char *own_storage; /* where those parts begin */
    size_t memory_held;
    nt_slot_kinds kinds;
    nt_softmax *draft_softmaxes; /* on the device; room for nt_most_draft_logits */
    nt_mailbox *mailbox;
    uint64_t clock; /* see api/growth.h */
    uint64_t room_until;
    size_t params_size; /* the caller's */
    size_t request_size;
    nt_shard shard;
    nt_slot_entry entries[];
};

static inline bool nt_is_shard(const nextok_sampler *sampler) {
    return sampler->shard.given.ranks > 0;
}

/* How many columns of the logits are the sampler's. */
static inline int32_t nt_columns_of(const nextok_sampler *sampler) {
    const int32_t *own = &sampler->shard.starts[sampler->shard.given.rank];
    return nt_is_shard(sampler) ? own[1] - own[0] : sampler->limits.vocab;
}

/* How many rows of draft logits one call can have. */
static inline int64_t nt_most_draft_logits(const nextok_sampler *sampler) {
    return NEXTOK_MAX_DRAFTS + 64 * (int64_t)sampler->slots.count;
}

/* Refuses a slot that is out of range or, with `running`, not started. */
nextok_error nt_check_slot(const nextok_sampler *sampler, const char *name, int64_t slot,
                           bool running);

/* Records that the current call names a slot, and refuses a second time if either `changes` it. The
 * caller clears the entry's `uses` afterwards. */
nextok_error nt_name_slot(nextok_sampler *sampler, const char *name, int64_t slot, bool changes);

/* Refuses an entry of a token array that a history cannot hold. */
static inline nextok_error nt_check_id(const char *name, int64_t id) {
    if (id > INT32_MAX) {
        return NT_REFUSE("%s holds token %" PRId64 ", but ids must be at most %d", name, id,
                         INT32_MAX);
    }
    return NEXTOK_OK;
}

#endif

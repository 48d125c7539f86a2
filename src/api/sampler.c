#include "api/sampler.h"

#include <stdlib.h>

#include "api/backends.h"
#include "api/ledger.h"
#include "api/shard.h"

#define MAX_SLOTS ((int64_t)1 << 24)

/* A sampler's one allocation on its device: the states, a shard's rounds, the workspace, then the
 * bodies. */
typedef struct layout {
    size_t shard_at;
    size_t workspace_at;
    size_t bodies_at;
    size_t size;
} layout;

/* Gives `bytes` their place at *end, and returns it. */
static uint32_t place(uint32_t *end, size_t bytes) {
    const uint32_t start = *end;
    *end += (uint32_t)NT_ROUND_UP(bytes, sizeof(nt_bulk));
    return start;
}

static nt_slots plan_slots(const nextok_config *config, nt_columns own) {
    const size_t bitmap =
        NT_LEAD_BYTES + (size_t)NT_CEIL_DIV(NT_MAX(own.stop - own.origin, 0), NT_BLOCK) * 4;
    const int64_t most_notes = NT_MIN(config->max_history, 2 * (int64_t)(own.stop - own.start)) +
                               config->max_logit_bias + config->max_stop_tokens;
    nt_slots slots = {
        .count = (int32_t)config->slots, .max_history = (int32_t)config->max_history, .own = own};
    slots.ring_mask = (1U << nt_bit_width((uint64_t)config->max_history - 1)) - 1;
    slots.note_capacity = (uint32_t)NT_CAPACITY_FOR(most_notes);
    place(&slots.body_size, (size_t)config->max_logit_bias * sizeof(nextok_bias));
    slots.stops_at = place(&slots.body_size, (size_t)config->max_stop_tokens * sizeof(int32_t));
    slots.allowed_at = place(&slots.body_size, bitmap) + NT_LEAD_BYTES;
    slots.ring_at = place(&slots.body_size, ((size_t)slots.ring_mask + 1) * sizeof(int32_t));
    slots.touched_at = place(&slots.body_size, bitmap) + NT_LEAD_BYTES;
    slots.notes_at = place(&slots.body_size, slots.note_capacity * sizeof(nt_note));
    return slots;
}

static nextok_error check_config(const nextok_config *config) {
    NT_TRY(nt_check_range("vocab_size", config->vocab_size, 1, NEXTOK_MAX_VOCAB));
    NT_TRY(nt_check_range("slots", config->slots, 1, MAX_SLOTS));
    NT_TRY(nt_check_range("max_history", config->max_history, 1, NEXTOK_MAX_HISTORY));
    NT_TRY(nt_check_range("max_logit_bias", config->max_logit_bias, 0, NEXTOK_MAX_VOCAB));
    NT_TRY(nt_check_range("max_stop_tokens", config->max_stop_tokens, 0, NEXTOK_MAX_VOCAB));
    NT_TRY(
        nt_check_range("max_sequence_tokens", config->max_sequence_tokens, 0, NEXTOK_MAX_HISTORY));
    return nt_check_range("fallback_token", config->fallback_token, 0, config->vocab_size - 1);
}

/* Fills in all of the sampler but its pointers. */
static nextok_error plan_sampler(const nextok_config *given, nextok_sampler *sampler,
                                 layout *memory) {
    nextok_config config = nextok_default_config();
    NT_TRY(nt_import("config", given, &config, sizeof config));
    NT_TRY(check_config(&config));
    nt_columns own = {0, (int32_t)config.vocab_size, 0};
    nt_shard shard = {0};
    if (config.shard) {
        NT_TRY(nt_plan_shard(&config, &shard, &own));
    }
    *sampler = (nextok_sampler){.slots = plan_slots(&config, own),
                                .shard = shard,
                                .params_size = NT_MIN(config.params_size, sizeof(nextok_params)),
                                .request_size = NT_MIN(config.request_size, sizeof(nextok_request)),
                                .max_sequence_tokens = (int32_t)config.max_sequence_tokens,
                                .vocab = (int32_t)config.vocab_size,
                                .fallback_token = (int32_t)config.fallback_token,
                                .max_logit_bias = (int32_t)config.max_logit_bias,
                                .max_stop_tokens = (int32_t)config.max_stop_tokens};
    NT_TRY(nt_choose_runtime(&config, config.device, &sampler->runtime));
    const nt_runtime *runtime = &sampler->runtime;
    const size_t slots = (size_t)config.slots;
    const size_t workspace =
        runtime->platform->workspace_size(runtime, sampler->vocab, sampler->slots.count);
    memory->shard_at = NT_ROUND_UP(slots * sizeof(nt_state), 256);
    memory->workspace_at = memory->shard_at + nt_shard_memory(&shard);
    memory->bodies_at = memory->workspace_at + NT_ROUND_UP(workspace, 256);
    memory->size = memory->bodies_at + slots * sampler->slots.body_size;
    return NEXTOK_OK;
}

nextok_error nextok_sampler_memory_size(const nextok_config *config, size_t *bytes) {
    nextok_sampler sampler;
    layout memory;
    NT_TRY(nt_check_pointer("bytes", bytes));
    NT_TRY(plan_sampler(config, &sampler, &memory));
    *bytes = memory.size;
    return NEXTOK_OK;
}

nextok_error nextok_sampler_create(const nextok_config *config, nextok_sampler **sampler) {
    nextok_sampler planned;
    layout memory;
    void *base = NULL;
    NT_TRY(nt_check_pointer("sampler", sampler));
    NT_TRY(plan_sampler(config, &planned, &memory));
    const nt_platform *platform = planned.runtime.platform;
    NT_TRY(platform->allocate(planned.runtime.device, memory.size, memory.workspace_at, &base));
    const size_t size = sizeof planned + (size_t)planned.slots.count * sizeof(nt_ledger_entry);
    nextok_sampler *made = calloc(1, size);
    if (!made) {
        platform->release(planned.runtime.device, base);
        return NT_NO_HOST_MEMORY(size);
    }
    *made = planned;
    made->slots.states = base;
    made->runtime.workspace = (char *)base + memory.workspace_at;
    made->slots.bodies = (char *)base + memory.bodies_at;
    made->shard.memory = (char *)base + memory.shard_at;
    const nextok_error error = nt_is_shard(made) ? nt_join_ranks(made) : NEXTOK_OK;
    if (error) {
        nextok_sampler_destroy(made);
        return error;
    }
    *sampler = made;
    return NEXTOK_OK;
}

void nextok_sampler_destroy(nextok_sampler *sampler) {
    if (sampler) {
        nt_free_ledger(sampler);
        sampler->runtime.platform->release(sampler->runtime.device, sampler->slots.states);
        free(sampler);
    }
}

const char *nextok_sampler_backend(const nextok_sampler *sampler) {
    return sampler ? sampler->runtime.backend : NULL;
}

nextok_error nt_check_slot(const nextok_sampler *sampler, const char *name, int64_t slot,
                           bool running) {
    NT_TRY(nt_check_range(name, slot, 0, sampler->slots.count - 1));
    if (running && !sampler->entries[slot].params) {
        return NT_REFUSE("%s is %" PRId64 ", but that slot is not started", name, slot);
    }
    return NEXTOK_OK;
}

nextok_error nt_name_slot(nextok_sampler *sampler, const char *name, int64_t slot) {
    if (sampler->entries[slot].named) {
        return NT_REFUSE("%s %" PRId64 " is named twice, but one call may change a slot once", name,
                         slot);
    }
    sampler->entries[slot].named = true;
    return NEXTOK_OK;
}

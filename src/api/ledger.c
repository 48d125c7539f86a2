#include "api/ledger.h"

#include <stdlib.h>

/* Lays an annex out from `base`, which may be NULL, and returns its size. */
static size_t lay_out_annex(const nextok_sampler *sampler, char *base, nt_annex *annex) {
    const size_t ring = (size_t)sampler->slots.ring_mask + 1;
    const size_t bitmap = (size_t)NT_CEIL_DIV(sampler->vocab, NT_BLOCK) * sizeof(uint32_t);
    const size_t sequences = (size_t)sampler->max_sequence_tokens;
    const nt_columns own = sampler->slots.own;
    const size_t marks =
        NT_MIN((size_t)sampler->slots.max_history + sequences / 2, (size_t)(own.stop - own.start));
    const size_t sizes[] = {ring * sizeof(float),
                            bitmap,
                            bitmap,
                            sequences * sizeof(int32_t),
                            (ring + 1) * sizeof(int32_t),
                            NT_CAPACITY_FOR(marks) * sizeof(nt_note)};
    void *parts[sizeof sizes / sizeof *sizes];
    size_t end = 0;
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        parts[i] = base ? base + end : NULL;
        end += NT_ROUND_UP(sizes[i], sizeof(nt_bulk));
    }
    *annex = (nt_annex){parts[0], parts[1], parts[2], parts[3], parts[4], parts[5]};
    return end;
}

nt_annex nt_annex_of(const nextok_sampler *sampler, int64_t slot) {
    nt_annex annex = {0};
    if (sampler->entries[slot].annex) {
        lay_out_annex(sampler, sampler->entries[slot].annex, &annex);
    }
    return annex;
}

static nextok_error allocate_annex(const nextok_sampler *sampler, nt_ledger_entry *entry) {
    nt_annex annex;
    const size_t size = lay_out_annex(sampler, NULL, &annex);
    void *memory = NULL;
    NT_TRY(sampler->runtime.platform->allocate(sampler->runtime.device, size, 0, &memory));
    entry->annex = memory;
    return NEXTOK_OK;
}

const int32_t *nt_copy_ids(const int32_t *list, size_t length, int32_t **end) {
    if (length == 0) {
        return NULL;
    }
    *end += length;
    return memcpy(*end - length, list, length * sizeof *list);
}

nextok_error nt_prepare_entry(nextok_sampler *sampler, int64_t slot, const nextok_params *params,
                              bool uses_annex) {
    nt_ledger_entry *entry = &sampler->entries[slot];
    if (uses_annex && !entry->annex) {
        NT_TRY(allocate_annex(sampler, entry));
    }
    const size_t allowed = nt_is_shard(sampler) ? params->allowed_token_count : 0;
    const size_t size =
        sizeof *params +
        (params->dry_breakers_length + params->bad_words_length + allowed) * sizeof(int32_t);
    nextok_params *copy = malloc(size);
    if (!copy) {
        return NT_NO_HOST_MEMORY(size);
    }
    int32_t *end = (int32_t *)(copy + 1);
    *copy = *params;
    copy->size = sizeof *copy;
    copy->logit_bias = NULL;
    copy->stop_tokens = NULL;
    copy->allowed_tokens = nt_copy_ids(params->allowed_tokens, allowed, &end);
    copy->dry_breakers = nt_copy_ids(params->dry_breakers, params->dry_breakers_length, &end);
    copy->bad_words = nt_copy_ids(params->bad_words, params->bad_words_length, &end);
    entry->prepared = copy;
    entry->prepared_uses_annex = uses_annex;
    return NEXTOK_OK;
}

void nt_settle_entry(nextok_sampler *sampler, int64_t slot, bool done) {
    nt_ledger_entry *entry = &sampler->entries[slot];
    if (done && entry->prepared) {
        free(entry->params);
        entry->params = entry->prepared;
        entry->uses_annex = entry->prepared_uses_annex;
    } else {
        free(entry->prepared);
    }
    entry->prepared = NULL;
}

void nt_stop_entry(nextok_sampler *sampler, int64_t slot) {
    free(sampler->entries[slot].params);
    sampler->entries[slot].params = NULL;
}

void nt_free_ledger(nextok_sampler *sampler) {
    for (int32_t slot = 0; slot < sampler->slots.count; slot++) {
        free(sampler->entries[slot].params);
        if (sampler->entries[slot].annex) {
            sampler->runtime.platform->release(sampler->runtime.device,
                                               sampler->entries[slot].annex);
        }
    }
}

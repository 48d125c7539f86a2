#include "api/records.h"

#include <stdlib.h>

#include "api/storage.h"
#include "spec/fields.h"

/* One allocation, which a record's `params` points to: this, and then the lists. */
typedef struct held_request {
    nextok_params params;
    nt_request_record prepared;
} held_request;

const int32_t *nt_copy_ids(const int32_t *list, size_t length, int32_t **end) {
    if (length == 0) {
        return NULL;
    }
    *end += length;
    return memcpy(*end - length, list, length * sizeof *list);
}

static size_t order_size(const nextok_params *params) {
    return params->order ? strlen(params->order) + 1 : 0;
}

size_t nt_held_lists_size(const nextok_params *params) {
    size_t size = NT_ROUND_UP(order_size(params), sizeof(int32_t));
    NT_FOR_EACH_PARAM(param) {
        size +=
            param->kind >= NT_PARAM_SEQUENCES ? nt_list_length(params, param) * sizeof(int32_t) : 0;
    }
    return size;
}

void nt_copy_held_lists(nextok_params *params, int32_t **end) {
    NT_FOR_EACH_PARAM(param) {
        if (param->kind >= NT_PARAM_SEQUENCES) {
            const int32_t **list = (const int32_t **)((char *)params + param->offset);
            *list = nt_copy_ids(*list, nt_list_length(params, param), end);
        }
    }
    if (params->order) {
        params->order = memcpy(*end, params->order, order_size(params));
        *end += NT_CEIL_DIV(order_size(params), sizeof(int32_t));
    }
}

static nextok_error hold_params(const nextok_params *params, held_request **held) {
    const size_t size = sizeof **held + nt_held_lists_size(params);
    *held = malloc(size);
    if (!*held) {
        return NT_NO_HOST_MEMORY(size);
    }
    nextok_params *copy = &(*held)->params;
    int32_t *end = (int32_t *)(*held + 1);
    *copy = *params;
    copy->size = sizeof *copy;
    copy->logit_bias = NULL;
    copy->stop_tokens = NULL;
    copy->allowed_tokens = NULL;
    nt_copy_held_lists(copy, &end);
    return NEXTOK_OK;
}

nextok_error nt_prepare_entry(nextok_sampler *sampler, nt_request_record record,
                              nt_command *command, void *stream) {
    held_request *held = NULL;
    NT_TRY(hold_params(record.params, &held));
    const nextok_error error =
        nt_find_storage(sampler, command->slot, record.needs, stream, &record.storage);
    if (error) {
        free(held);
        return error;
    }
    nt_point_command_at(sampler, record.storage, command);
    record.params = &held->params;
    held->prepared = record;
    sampler->entries[command->slot].prepared = &held->prepared;
    return NEXTOK_OK;
}

static void replace_record(nextok_sampler *sampler, nt_request_record *record,
                           nt_request_record next, void *stream) {
    const nt_request_record last = *record;
    *record = next;
    nt_release_storage(sampler, last.storage, next.storage, stream);
    free(last.params);
}

static void add_kinds(nt_slot_kinds *total, nt_slot_kinds kinds, int32_t sign) {
    total->all += sign * kinds.all;
    total->hard += sign * kinds.hard;
    total->uncommon += sign * kinds.uncommon;
    total->nuclei += sign * kinds.nuclei;
}

static void replace_running(nextok_sampler *sampler, nt_slot_entry *entry, nt_request_record next,
                            void *stream) {
    sampler->shard.slots_that_gather[entry->running.gathering]--;
    sampler->shard.slots_that_gather[next.gathering]++;
    add_kinds(&sampler->kinds, entry->running.kinds, -1);
    add_kinds(&sampler->kinds, next.kinds, 1);
    replace_record(sampler, &entry->running, next, stream);
}

void nt_settle_entry(nextok_sampler *sampler, int64_t slot, bool done, void *stream) {
    nt_slot_entry *entry = &sampler->entries[slot];
    if (entry->prepared && done) {
        replace_running(sampler, entry, *entry->prepared, stream);
    } else if (entry->prepared) {
        replace_record(sampler, entry->prepared, entry->running, stream);
    }
    entry->prepared = NULL;
}

static nextok_error send_command(nextok_sampler *sampler, const nt_command *command, void *stream) {
    const nt_runtime *runtime = &sampler->runtime;
    nt_staging staging = {0};
    NT_TRY(runtime->platform->stage(runtime->device, sizeof *command, &staging));
    memcpy(staging.host, command, sizeof *command);
    return runtime->platform->run_commands(runtime, &sampler->slots, 1, &staging, stream);
}

nextok_error nt_run_one_command(nextok_sampler *sampler, nt_request_record record,
                                nt_command command, void *stream) {
    if (!record.params) {
        nt_point_command_at(sampler, (nt_storage){NULL, sampler->own_room}, &command);
        NT_TRY(send_command(sampler, &command, stream));
        replace_running(sampler, &sampler->entries[command.slot], record, stream);
        return NEXTOK_OK;
    }
    NT_TRY(nt_prepare_entry(sampler, record, &command, stream));
    const nextok_error error = send_command(sampler, &command, stream);
    nt_settle_entry(sampler, command.slot, !error, stream);
    return error;
}

void nt_free_slot_entries(nextok_sampler *sampler) {
    for (int32_t slot = 0; slot < sampler->slots.count; slot++) {
        const nt_request_record *record = &sampler->entries[slot].running;
        free(record->params);
        if (record->storage.memory) {
            sampler->runtime.platform->release(sampler->runtime.device, record->storage.memory);
        }
    }
}

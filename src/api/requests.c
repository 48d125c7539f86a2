/* start, update, fork and stop: each is checked in full, packed into commands, and only then run.
 */
#include "api/failures.h"
#include "api/growth.h"
#include "api/params.h"
#include "api/records.h"
#include "api/shard.h"
#include "spec/fp_modes.h"
#include "spec/rules.h"
#include "state/automaton.h"

#define HOST_CALL "slots are started, updated, forked and stopped between replays, not in them"

/* A caller's request, brought up to this release's structs. */
typedef struct parts {
    nextok_request request;
    nextok_params params;
} parts;

typedef struct packer {
    nt_staging staging;
    size_t used;
    uint32_t *seen; /* a zeroed bitmap of the vocabulary */
} packer;

static nextok_error import_parts(const nextok_request *given, parts *result) {
    result->request = nextok_default_request();
    result->params = nextok_default_params();
    NT_TRY(nt_import("request", given, &result->request, sizeof result->request));
    return result->request.params
               ? nt_import("params", result->request.params, &result->params, sizeof result->params)
               : NEXTOK_OK;
}

/* An older caller's requests are shorter, and so closer together. */
static const nextok_request *request_at(const nextok_request *requests, size_t index) {
    return (const nextok_request *)((const char *)requests + index * requests->size);
}

static size_t bitmap_size(const nextok_sampler *sampler) {
    return (size_t)NT_CEIL_DIV(sampler->limits.vocab, NT_BLOCK) * sizeof(uint32_t);
}

static nextok_error check_ids(const nextok_sampler *sampler, const char *name,
                              const nextok_array *ids) {
    if (!nt_present(ids)) {
        return NEXTOK_OK;
    }
    NT_TRY(nt_check_array(name, ids, NT_INTEGER_TYPES, sampler->runtime.device, true));
    if (ids->ndim != 1) {
        return NT_REFUSE("%s has shape %s, but must have one axis", name, nt_shape_text(ids).text);
    }
    return NEXTOK_OK;
}

static size_t padded(size_t bytes) {
    return NT_ROUND_UP(bytes, 16);
}

/* No more ids are packed than can fit: the count alone then refuses the request. */
static int64_t room_for_ids(const nextok_sampler *sampler, const nextok_array *ids) {
    return nt_present(ids) && ids->device == NEXTOK_CPU
               ? NT_MIN(ids->shape[0], sampler->limits.max_history)
               : 0;
}

static size_t sequences_size(const nextok_params *params) {
    return nt_held_lists_size(params) +
           nt_most_nodes(params->dry_breakers_length) * sizeof(nt_node);
}

/* Checks what can be checked without memory, and adds the bytes that packing takes to *size. */
static nextok_error check_parts(const nextok_sampler *sampler, const parts *given, bool starts,
                                size_t *size) {
    const nextok_request *request = &given->request;
    NT_TRY(nt_check_slot(sampler, "slot", request->slot, !starts));
    NT_TRY(nt_check_params(&sampler->limits, &given->params));
    NT_TRY(check_ids(sampler, "prompt", &request->prompt));
    NT_TRY(check_ids(sampler, "output", &request->output));
    *size += padded(given->params.logit_bias_count * sizeof(nextok_bias)) +
             padded(given->params.stop_token_count * sizeof(int32_t)) +
             (given->params.allowed_tokens ? nt_bitmap_bytes(sampler->slots.vocab) : 0) +
             padded(sequences_size(&given->params)) +
             padded((size_t)room_for_ids(sampler, &request->prompt) * sizeof(int32_t)) +
             padded((size_t)room_for_ids(sampler, &request->output) * sizeof(int32_t));
    return NEXTOK_OK;
}

/* Returns where the host writes the bytes, and in *on_device where the command finds them. */
static void *reserve(packer *pack, size_t bytes, const void **on_device) {
    *on_device = pack->staging.device + pack->used;
    pack->used += padded(bytes);
    return pack->staging.host + pack->used - padded(bytes);
}

static const void *pack_list(packer *pack, const void *list, size_t bytes) {
    const void *on_device = NULL;
    if (bytes > 0) {
        memcpy(reserve(pack, bytes, &on_device), list, bytes);
    }
    return on_device;
}

static const uint32_t *pack_allowed(const nextok_sampler *sampler, packer *pack,
                                    const nextok_params *params) {
    const void *on_device = NULL;
    if (params->allowed_tokens) {
        const size_t bytes = nt_bitmap_bytes(sampler->slots.vocab);
        uint32_t *bitmap = memset(reserve(pack, bytes, &on_device), 0, bytes);
        for (size_t i = 0; i < params->allowed_token_count; i++) {
            const int32_t token = params->allowed_tokens[i];
            if (token >= 0 && token < sampler->slots.vocab) {
                bitmap[nt_block_of(token)] |= nt_token_bit(token);
            }
        }
    }
    return on_device;
}

static nextok_error pack_sequences(packer *pack, const nextok_params *params, nt_command *command) {
    nt_sequence_rules *sequence = &command->rules.sequence;
    const size_t breakers = (size_t)sequence->breakers_length;
    const void *on_device = NULL;
    int32_t *end = reserve(pack, sequences_size(params), &on_device);
    int32_t nodes = 0;
    nt_copy_ids(params->dry_breakers, breakers, &end);
    nt_copy_ids(params->bad_words, params->bad_words_length, &end);
    if (breakers) {
        NT_TRY(nt_build_automaton(params->dry_breakers, breakers, (nt_node *)end, &nodes));
    }
    sequence->automaton_length = nodes * NT_NODE_LENGTH;
    end += sequence->automaton_length;
    nt_copy_ids(params->thinking_start, params->thinking_start_length, &end);
    nt_copy_ids(params->thinking_end, params->thinking_end_length, &end);
    nt_copy_ids(params->thinking_natural_end, params->thinking_natural_end_length, &end);
    command->lists.sequences = on_device;
    return NEXTOK_OK;
}

/* The usual prompt, contiguous with no padding and no bad id, in a loop that vectorises. */
NT_INLINE bool copy_plain_ids(const void *ids, int32_t dtype, int64_t length,
                              int32_t *restrict packed) {
    uint64_t bits = 0;
    for (int64_t i = 0; i < length; i++) {
        const uint64_t id =
            (uint64_t)(dtype == NEXTOK_I32 ? ((const int32_t *)ids)[i] : ((const int64_t *)ids)[i]);
        bits |= id;
        packed[i] = (int32_t)id;
    }
    return bits <= INT32_MAX;
}

static const char *history_limit_name(const nextok_sampler *sampler) {
    return sampler->slots.drop_oldest ? "max_history" : "the limit on a slot's history";
}

static nextok_error pack_ids(const nextok_sampler *sampler, packer *pack, const char *name,
                             const nextok_array *array, nt_ids *ids) {
    if (!nt_present(array)) {
        return NEXTOK_OK;
    }
    const nt_ids given = {array->data, array->strides[0] * nt_dtype_size(array->dtype),
                          array->dtype, (int32_t)array->shape[0]};
    if (array->device != NEXTOK_CPU) {
        *ids = given;
        return NEXTOK_OK;
    }
    const int64_t room = room_for_ids(sampler, array);
    const void *on_device = NULL;
    int32_t *packed = reserve(pack, (size_t)room * sizeof *packed, &on_device);
    *ids = (nt_ids){on_device, sizeof *packed, NEXTOK_I32, given.length};
    if (room == given.length && array->strides[0] == 1 &&
        ((given.dtype == NEXTOK_I32 && copy_plain_ids(given.data, NEXTOK_I32, room, packed)) ||
         (given.dtype == NEXTOK_I64 && copy_plain_ids(given.data, NEXTOK_I64, room, packed)))) {
        return NEXTOK_OK;
    }
    ids->length = 0;
    for (int32_t i = 0; i < given.length; i++) {
        const int64_t id = nt_id_at(given, i);
        NT_TRY(nt_check_id(name, id));
        if (id >= 0 && ids->length++ < room) {
            packed[ids->length - 1] = (int32_t)id;
        }
        if (ids->length > NEXTOK_MAX_HISTORY) { /* counting on would only delay the refusal */
            return NT_REFUSE("%s has more than %d tokens, but %s is %d", name, NEXTOK_MAX_HISTORY,
                             history_limit_name(sampler), sampler->limits.max_history);
        }
    }
    return NEXTOK_OK;
}

static nextok_error check_length(const nextok_sampler *sampler, int64_t length) {
    if (length > sampler->limits.max_history) {
        return NT_REFUSE("prompt and output have %" PRId64 " tokens, but %s is %d", length,
                         history_limit_name(sampler), sampler->limits.max_history);
    }
    return NEXTOK_OK;
}

static nextok_error pack_command(nextok_sampler *sampler, packer *pack, const parts *given,
                                 bool starts, nt_command *command) {
    const nextok_request *request = &given->request;
    const nextok_params *params = &given->params;
    *command = (nt_command){
        .slot = (int32_t)request->slot,
        .source = starts ? -1 : (int32_t)request->slot,
        .phase = NT_RUNNING,
        .has_rules = starts || request->params,
        .has_seed = starts || params->has_seed,
        .rules = nt_plan_rules(params, sampler->limits.vocab),
        .has_feedback = !isnan(nt_given_feedback(params)),
        .seed = params->seed,
        .feedback = nt_first_feedback(params),
        .dropped_prompt = params->dropped_prompt,
        .dropped_output = params->dropped_output,
    };
    if (starts) { /* absent lists are empty ones, which dropped tokens may have come before */
        command->prompt.dtype = NEXTOK_I32;
        command->output.dtype = NEXTOK_I32;
    }
    if (nt_is_shard(sampler)) {
        NT_TRY(nt_check_shardable(&sampler->shard, &command->rules));
        command->rules.fingerprint = nt_fingerprint(params);
    }
    NT_TRY(nt_check_distinct_biases(params, sampler->limits.vocab, pack->seen));
    command->lists.bias =
        pack_list(pack, params->logit_bias, params->logit_bias_count * sizeof(nextok_bias));
    command->lists.stops =
        pack_list(pack, params->stop_tokens, params->stop_token_count * sizeof(int32_t));
    command->lists.allowed = pack_allowed(sampler, pack, params);
    NT_TRY(pack_sequences(pack, params, command));
    NT_TRY(pack_ids(sampler, pack, "prompt", &request->prompt, &command->prompt));
    NT_TRY(pack_ids(sampler, pack, "output", &request->output, &command->output));
    if (params->dropped_output > 0 && command->prompt.length > 0) {
        return NT_REFUSE("dropped_output is %" PRId64
                         ", but must be 0 when a prompt is given: parameters from a history "
                         "describe that history",
                         params->dropped_output);
    }
    NT_TRY(check_length(sampler, (int64_t)command->prompt.length + command->output.length));
    return starts && !params->has_seed ? nt_seed_for_request(sampler, &command->seed) : NEXTOK_OK;
}

static nt_room room_for_lists(const nt_rules *rules) {
    return (nt_room){.biases = rules->bias_count,
                     .stops = rules->stop_count,
                     .sequences = nt_lists_length(&rules->sequence),
                     .sequence = rules->has_sequence_state};
}

static nt_slot_kinds kinds_of(const nt_rules *rules) {
    return (nt_slot_kinds){.all = 1,
                           .hard = rules->sampling.is_hard,
                           .uncommon = !rules->is_common,
                           .nuclei = nt_leading_cut(rules->sampling.cuts) == NT_TOP_P};
}

/* Prepares the slot's record: what it has now, with the parts that the command replaces. */
static nextok_error prepare_record(nextok_sampler *sampler, nextok_params *params,
                                   nt_command *command, void *stream) {
    nt_request_record record = nt_record_now(sampler, command->slot);
    /* Graph replays may have filled the ring unseen, so an output that stays keeps all of it. */
    const int32_t least = command->output.dtype == NEXTOK_ABSENT ? record.needs.history : 0;
    if (command->has_rules) {
        record.params = params;
        record.kinds = kinds_of(&command->rules);
        record.needs = room_for_lists(&command->rules);
        record.gathering = nt_gathering_for(&command->rules);
    }
    if (command->prompt.dtype != NEXTOK_ABSENT) {
        record.prompt_held = command->prompt.length;
    }
    if (command->output.dtype != NEXTOK_ABSENT) {
        record.output_held = command->output.length;
        record.stamp = nt_fresh_stamp(sampler);
    }
    const int64_t tokens = record.prompt_held + record.output_held;
    if (!sampler->slots.drop_oldest &&
        (command->prompt.dtype != NEXTOK_ABSENT || command->output.dtype != NEXTOK_ABSENT)) {
        NT_TRY(check_length(sampler, tokens));
    }
    record.needs.history = NT_MAX(nt_history_room(sampler, tokens), least);
    return nt_prepare_entry(sampler, record, command, stream);
}

static nextok_error in_request(nextok_error error, size_t index, size_t count) {
    if (error != NEXTOK_OK && count > 1) {
        nt_prefix_error("request %zu: ", index);
    }
    return error;
}

/* Counts in *named the requests whose slots it has named, and may have prepared. */
static nextok_error pack_commands(nextok_sampler *sampler, const nextok_request *requests,
                                  size_t count, bool starts, packer *pack, size_t *named,
                                  void *stream) {
    nt_command *commands = (nt_command *)pack->staging.host;
    for (size_t i = 0; i < count; i++) {
        parts given;
        nt_command *command = &commands[i];
        (void)import_parts(request_at(requests, i), &given);
        NT_TRY(in_request(pack_command(sampler, pack, &given, starts, command), i, count));
        NT_TRY(in_request(nt_name_slot(sampler, "slot", command->slot, true), i, count));
        *named = i + 1;
        NT_TRY(in_request(prepare_record(sampler, &given.params, command, stream), i, count));
    }
    return NEXTOK_OK;
}

static void settle_entries(nextok_sampler *sampler, const nextok_request *requests, size_t count,
                           bool done, void *stream) {
    for (size_t i = 0; i < count; i++) {
        parts given;
        (void)import_parts(request_at(requests, i), &given);
        sampler->entries[given.request.slot].uses = 0;
        nt_settle_entry(sampler, given.request.slot, done, stream);
    }
}

NT_OUTLINE nextok_error run_requests(nextok_sampler *sampler, const nextok_request *requests,
                                     size_t count, bool starts, void *stream) {
    const nt_runtime *runtime = &sampler->runtime;
    const size_t commands_size = padded(count * sizeof(nt_command));
    size_t size = commands_size;
    bool has_bias = false;
    for (size_t i = 0; i < count; i++) {
        parts given;
        NT_TRY(in_request(import_parts(request_at(requests, i), &given), i, count));
        NT_TRY(in_request(check_parts(sampler, &given, starts, &size), i, count));
        has_bias |= given.params.logit_bias_count > 0;
    }
    NT_TRY(nt_check_not_capturing(runtime, stream, HOST_CALL));
    /* The bitmap for the bias check borrows the staging's end, which is not sent. */
    const size_t seen_size = has_bias ? bitmap_size(sampler) : 0;
    packer pack = {.used = commands_size};
    NT_TRY(runtime->platform->stage(runtime->device, size + seen_size, &pack.staging));
    pack.seen = memset(pack.staging.host + size, 0, seen_size);
    pack.staging.size = size;
    size_t named = 0;
    const uint64_t seeds_made = sampler->shard.seeds_made;
    nextok_error error = pack_commands(sampler, requests, count, starts, &pack, &named, stream);
    if (error) {
        runtime->platform->discard(&pack.staging);
    } else {
        error = runtime->platform->run_commands(runtime, &sampler->slots, (int32_t)count,
                                                &pack.staging, stream);
    }
    settle_entries(sampler, requests, named, !error, stream);
    nt_settle_seeds(sampler, seeds_made, !error);
    return error;
}

static nextok_error run_requests_safely(nextok_sampler *sampler, const nextok_request *requests,
                                        size_t count, bool starts, void *stream) {
    NT_TRY(nt_report_earlier_failures(sampler));
    if (count == 0) {
        return NEXTOK_OK;
    }
    NT_TRY(nt_check_pointer("request", requests));
    if (count > (size_t)sampler->slots.count) {
        return NT_REFUSE("there are %zu requests, but the sampler has %d slots", count,
                         sampler->slots.count);
    }
    const nt_fp_modes modes = nt_enter_default_modes();
    const nextok_error error = run_requests(sampler, requests, count, starts, stream);
    nt_restore_modes(modes);
    return error;
}

nextok_error nextok_sampler_start(nextok_sampler *sampler, const nextok_request *requests,
                                  size_t count, void *stream) {
    return run_requests_safely(sampler, requests, count, true, stream);
}

nextok_error nextok_sampler_update(nextok_sampler *sampler, const nextok_request *request,
                                   void *stream) {
    return run_requests_safely(sampler, request, 1, false, stream);
}

nextok_error nextok_sampler_fork(nextok_sampler *sampler, int64_t source, int64_t destination,
                                 const uint64_t *seed, void *stream) {
    NT_TRY(nt_report_earlier_failures(sampler));
    NT_TRY(nt_check_slot(sampler, "source", source, true));
    NT_TRY(nt_check_slot(sampler, "destination", destination, false));
    NT_TRY(nt_check_not_capturing(&sampler->runtime, stream, HOST_CALL));
    nt_command command = {.slot = (int32_t)destination,
                          .source = (int32_t)source,
                          .has_seed = true,
                          .seed = seed ? *seed : 0};
    nt_request_record record = nt_record_now(sampler, source);
    record.stamp = nt_fresh_stamp(sampler);
    const uint64_t seeds_made = sampler->shard.seeds_made;
    nextok_error error = seed ? NEXTOK_OK : nt_seed_for_request(sampler, &command.seed);
    error = error ? error : nt_run_one_command(sampler, record, command, stream);
    nt_settle_seeds(sampler, seeds_made, !error);
    return error;
}

nextok_error nextok_sampler_stop(nextok_sampler *sampler, int64_t slot, void *stream) {
    NT_TRY(nt_report_earlier_failures(sampler));
    NT_TRY(nt_check_slot(sampler, "slot", slot, false));
    NT_TRY(nt_check_not_capturing(&sampler->runtime, stream, HOST_CALL));
    const nt_command command = {.slot = (int32_t)slot, .source = -1, .phase = NT_STOPPED};
    return nt_run_one_command(sampler, (nt_request_record){0}, command, stream);
}

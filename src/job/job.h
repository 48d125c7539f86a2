/* A checked call that reads logits, and how each of its rows is set up from it. */
#ifndef NT_JOB_JOB_H
#define NT_JOB_JOB_H

#include "base/column.h"
#include "base/failures.h"
#include "job/row.h"
#include "job/sharding.h"

typedef enum nt_operation { NT_SAMPLE, NT_SCORE, NT_PROCESS, NT_VERIFY } nt_operation;

/* Far from small numbers, so that callers' neighbouring seeds do not share rows. */
#define NT_ROW_SEED_STEP 0x9E3779B97F4A7C15U

/* The parameters of a call without slots. */
typedef struct nt_settings {
    nt_sampling sampling; /* for all rows, unless they vary */
    bool vary;
    bool spread_seed;
    nt_column seed, temperature, top_k, top_p, min_p, convention;
} nt_settings;

/* What the host has seen of a running total. It cannot see one in device memory. */
typedef enum nt_ordering { NT_ORDER_UNKNOWN, NT_IN_ORDER, NT_OUT_OF_ORDER } nt_ordering;

typedef struct nt_drafts {
    nt_column tokens, ends, parents, probs;
    nt_column logits, logits_rows, temperature;
    nt_column append;
    nt_column accepted, path, emitted, rejected, acceptable;
    nt_softmax
        *softmaxes; /* [requests][most], of the draft logits; a total of 0 for a certain draft */
    int32_t logits_entries, logits_drafts; /* the leading axes of the draft logits */
    int32_t requests;
    int32_t most;      /* drafts in one request */
    int64_t total;     /* drafts in a ragged call, or by rows, the rows */
    bool by_rows;      /* `ends` counts rows, and the arrays of drafts have an entry for each row */
    bool by_blocks;    /* block verification */
    nt_ordering order; /* of `ends` */
} nt_drafts;

typedef struct nt_outputs {
    nt_column logprob, rank, top_tokens, top_logprobs, entropy, kept_count, kept_mask;
    nt_column logprobs_counts, logprob_ids, id_logprobs; /* the first two are inputs */
    nt_column values;                                    /* of a process call */
    bool scales_greedy; /* a greedy row's logprobs are scaled, whatever the job's mode */
    bool unnormalized;
} nt_outputs;

/* What kind of job it is. The code on a row's fast path takes this by value, so that a back end
 * can pass a constant, and get a shorter copy of that path for the commonest kind. */
typedef struct nt_form {
    nt_operation operation;
    int32_t inner; /* the length of the rows' second axis, or 1 */
    uint8_t logprobs_mode;
    uint8_t stage;
    bool has_slots;
    bool has_row_arrays; /* any of logits_rows, mask_rows, positions, append and logprobs_counts, or
                        a shard */
    bool wants_logprobs; /* any of logprob, rank, top_tokens and entropy */
    bool wants_raw;      /* and they are of the raw logits */
    bool wants_kept;
    bool tests_drafts; /* against their probabilities */
    int32_t ranks;     /* that share each row; 0 unless they exchange candidates */
} nt_form;

NT_INLINE bool nt_stops_at_edits(nt_form form) {
    return form.operation == NT_PROCESS && form.stage == NEXTOK_STAGE_EDITED;
}

/* Whether a job needs the kept set itself, and not just a draw from it. */
NT_INLINE bool nt_needs_kept_set(nt_form form) {
    return form.operation == NT_PROCESS || form.wants_kept || form.tests_drafts ||
           (form.wants_logprobs && form.logprobs_mode == NEXTOK_LOGPROBS_PROCESSED);
}

/* How many running requests are of each kind by which CUDA chooses its launches. */
typedef struct nt_slot_kinds {
    int32_t all;
    int32_t hard;
    int32_t uncommon;
    int32_t nuclei; /* whose top-p cuts the whole row */
} nt_slot_kinds;

/* On CUDA this is the kernel's argument. What every step reads comes first, to share cache lines.
 */
typedef struct nt_job {
    nt_form form;
    int32_t vocab;    /* the tokens of a row that the back end reads: on a shard, those staged */
    int32_t requests; /* the units of work: rows, except in verify */
    int32_t fallback_token;
    bool linear;
    bool may_append;
    nt_column logits, slot_ids, mask, tokens, status;
    nt_slots slots;
    nt_failures *failures;
    nt_column logits_rows, mask_rows, positions, append;
    int64_t logits_count, mask_count; /* the rows that logits_rows and mask_rows choose from */
    nt_settings settings;
    nt_column scored; /* the tokens of a score call */
    nt_outputs outputs;
    nt_drafts drafts;
    int32_t ids;         /* the whole vocabulary */
    nt_slot_kinds kinds; /* when the call is made, so only a hint */
    nt_sharding sharding;
} nt_job;

/* Where a row's inputs and outputs are. They differ only in verify. */
typedef struct nt_place {
    nt_at request; /* slot, settings, position and status */
    nt_at source;  /* logits and mask */
    nt_at result;
} nt_place;

NT_INLINE bool nt_row_appends(const nt_job *job, nt_at at) {
    return job->may_append && (!job->form.has_row_arrays || !nt_given(&job->append) ||
                               nt_integer(&job->append, at) != 0);
}

/* For one thread. */
NT_INLINE void nt_put_status(const nt_job *job, nt_at request, uint32_t status) {
    nt_put_integer(&job->status, request, 0, (int32_t)status);
    if (NT_RARELY(status)) {
        nt_report_failure(job->failures,
                          (uint32_t)(request.outer * job->form.inner + request.inner), status);
    }
}

/* Reads a row's settings into `params`, and tells whether they are valid. */
NT_INLINE bool nt_read_settings(const nt_settings *settings, nt_at at, nextok_params *params) {
    const int64_t convention = nt_integer(&settings->convention, at);
    params->temperature = nt_real(&settings->temperature, at);
    params->top_k = nt_integer(&settings->top_k, at);
    params->top_p = nt_real(&settings->top_p, at);
    params->min_p = nt_real(&settings->min_p, at);
    params->convention = (int32_t)convention;
    return nt_is_size(params->temperature) && nt_is_count_or_off((double)params->top_k) &&
           nt_is_share(params->top_p) && nt_is_share(params->min_p) &&
           nt_is_convention((double)convention);
}

NT_OUTLINE uint32_t nt_admit_settings(const nt_job *job, nt_at at, nt_row *row) {
    const nt_settings *settings = &job->settings;
    const uint64_t number = (uint64_t)at.outer * (uint64_t)job->form.inner + (uint64_t)at.inner;
    memset(&row->state, 0, offsetof(nt_state, rules.extras)); /* the rest is then never read */
    row->state.seed = (uint64_t)nt_integer(&settings->seed, at) +
                      (settings->spread_seed ? number * NT_ROW_SEED_STEP : 0);
    row->state.rules.sampling = settings->sampling;
    row->noise_position = 0;
    row->allowed = NULL;
    row->touched = NULL;
    if (settings->vary) {
        nextok_params params;
        if (!nt_read_settings(settings, at, &params)) {
            return NEXTOK_STATUS_BAD_INPUT;
        }
        row->state.rules.sampling = nt_plan_sampling(&params, job->vocab);
    }
    return 0;
}

/* For the group. Copies the slot's state into the row, if there is such a slot. */
NT_INLINE void nt_fetch_state(const nt_job *job, int64_t id, nt_row *row) {
    nt_group_sync();
    if (nt_group_leader()) {
        row->pending_count = 0;
    }
    if (id >= 0 && id < job->slots.count) {
        nt_copy(&row->state, &job->slots.states[id], sizeof(nt_state));
    }
    nt_group_sync();
}

/* The state has been fetched. */
NT_INLINE uint32_t nt_admit_slot(const nt_job *job, int64_t id, nt_row *row) {
    const nt_state *state = &row->state;
    if (NT_RARELY(state->phase != NT_RUNNING)) {
        return nt_phase_status(state->phase);
    }
    const nt_slot slot = nt_slot_of(&job->slots, id, state);
    row->slot = slot;
    row->allowed = state->rules.restricted ? slot.allowed : NULL;
    row->touched = state->rules.editing.edits || nt_bans_stops(state) ? slot.table.touched : NULL;
    row->noise_position = (uint64_t)state->position;
    return 0;
}

/* A spent thinking budget leaves one token, which no ban, edit or cut touches and by which no
 * sampler steers. */
NT_OUTLINE void nt_force_token(nt_row *row) {
    row->allowed = row->state.sequence.forced + row->origin / NT_BLOCK;
    row->mask = NULL;
    row->touched = NULL;
    row->state.rules.sampling.has_extras = false;
    row->next_feedback = row->state.feedback;
}

/* On a shard, each row of logits has a message. */
NT_INLINE int32_t nt_message_of(const nt_job *job, nt_at source) {
    return (int32_t)source.outer * (nt_given(&job->drafts.ends) ? 1 : job->drafts.most + 1) +
           source.inner;
}

/* Makes the bitmaps begin where a shard's staged row does. */
NT_INLINE void nt_admit_shard(const nt_job *job, nt_at source, nt_row *row) {
    const int32_t words = job->sharding.origin / NT_BLOCK;
    row->message = nt_message_of(job, source);
    row->origin = job->sharding.origin;
    row->mask = row->mask ? row->mask + words : NULL;
    row->mask_words -= words;
    row->allowed = row->allowed ? row->allowed + words : NULL;
    row->touched = row->touched ? row->touched + words : NULL;
}

/* Applies the optional index and position arrays. False if one holds a bad value. */
NT_LEAF bool nt_admit_row_arrays(const nt_job *job, nt_form form, nt_place place, nt_row *row) {
    row->appends = nt_row_appends(job, place.request);
    if (NT_UNCOMMONLY(nt_given(&job->logits_rows))) {
        const int64_t index = nt_integer(&job->logits_rows, place.source);
        if (index < 0 || index >= job->logits_count) {
            return false;
        }
        row->logits = nt_entry(&job->logits, nt_row_at(index, 0));
    }
    if (nt_given(&job->mask_rows)) {
        const int64_t index = nt_integer(&job->mask_rows, place.source);
        if (index < -1 || index >= job->mask_count) {
            return false;
        }
        row->mask = index < 0 ? NULL : (const uint32_t *)nt_entry(&job->mask, nt_row_at(index, 0));
    }
    if (nt_given(&job->outputs.logprobs_counts)) {
        const int64_t count = nt_integer(&job->outputs.logprobs_counts, place.request);
        if (count < -1 || count > row->top_count) {
            return false;
        }
        row->top_count = (int32_t)count;
    }
    if (form.ranks) {
        nt_admit_shard(job, place.source, row);
    }
    if (nt_given(&job->positions)) {
        const int64_t position = nt_integer(&job->positions, place.request);
        const uint64_t drafts_before =
            form.operation == NT_VERIFY ? (uint64_t)place.result.inner : 0;
        row->noise_position = (uint64_t)position + drafts_before;
        return position >= 0;
    }
    return true;
}

/* For the leader, after nt_fetch_state. Fills in `row`. `slot_id` is the row's entry in the job's
 * slots, if it has any. */
NT_INLINE void nt_admit(const nt_job *job, nt_form form, const nt_place *place, int64_t slot_id,
                        bool repeated, nt_row *row) {
    row->runs = false;
    if (form.has_slots) {
        row->status = nt_slot_id_status(&job->slots, slot_id, repeated);
        if (NT_RARELY(row->status || slot_id < 0)) {
            return;
        }
        row->status = nt_admit_slot(job, slot_id, row);
    } else {
        row->status = nt_admit_settings(job, place->request, row);
    }
    if (NT_RARELY(row->status)) {
        return;
    }
    row->logits = nt_entry(&job->logits, place->source);
    row->mask = nt_given(&job->mask) ? (const uint32_t *)nt_entry(&job->mask, place->source) : NULL;
    row->mask_words = job->mask.width;
    row->dtype = job->logits.dtype;
    row->vocab = job->vocab;
    row->origin = 0;
    row->linear = job->linear;
    row->appends = job->may_append;
    if (form.wants_logprobs) {
        row->top_count = job->outputs.top_tokens.width;
    }
    if (NT_RARELY(form.has_row_arrays) && !nt_admit_row_arrays(job, form, *place, row)) {
        row->status = NEXTOK_STATUS_BAD_INPUT;
        return;
    }
    if (NT_RARELY(row->appends && nt_overfills(&job->slots, &row->state, 1))) {
        row->status = NEXTOK_STATUS_FULL;
        return;
    }
    if (NT_UNCOMMONLY(form.has_slots && NT_RARELY(row->state.thought.forced))) {
        nt_force_token(row);
    }
    row->status = nt_first_needed(&row->state) < row->state.oldest ? NEXTOK_STATUS_TRUNCATED : 0;
    row->status |= row->state.sequence_status;
    row->runs = true;
}

/* Overrules the admission of a row that would have run. */
NT_INLINE void nt_refuse_row(nt_row *row, uint32_t status) {
    row->status = row->runs ? status : row->status;
    row->runs = false;
}

#endif

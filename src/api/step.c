/* The calls that read logits: sample, score, process and verify, with a sampler or without. */
#include "api/backends.h"
#include "api/call.h"
#include "api/failures.h"
#include "api/growth.h"
#include "api/head.h"
#include "api/host_data.h"
#include "api/shard.h"
#include "job/drafts.h"
#include "spec/fp_modes.h"
#include "train/jobs.h"

/* A call's arguments as they were passed. Those that its operation lacks are NULL. */
typedef struct arguments {
    nt_operation operation;
    nextok_sampler *sampler;
    const nextok_settings *settings;
    const nextok_batch *batch;
    const nextok_results *results;
    const nextok_drafts *drafts;
    const nextok_array *scored;
    const nextok_array *values;
    const nextok_array *status;
    nextok_stage stage;
} arguments;

static int64_t length_of(const nextok_array *array) {
    return array->ndim > 0 ? array->shape[0] : 1;
}

static nextok_error begin_with_slots(nt_call *call, const nextok_sampler *sampler) {
    nt_job *job = &call->job;
    if (call->batch.head && nt_is_shard(sampler)) {
        return NT_REFUSE("head is given, but a sampler that is a shard takes only logits");
    }
    job->form.has_slots = true;
    job->slots = sampler->slots;
    job->kinds = sampler->kinds;
    job->vocab = nt_columns_of(sampler);
    job->ids = sampler->limits.vocab;
    job->failures = &sampler->mailbox->failures;
    call->takes_failures_on = sampler->takes_failures_on;
    job->fallback_token = sampler->fallback_token;
    call->requests = nt_one_axis(length_of(&call->batch.slots));
    nt_begin_binding(&call->binder, &sampler->runtime, call->batch.stream);
    call->binder.rows_from = "slots";
    return nt_bind(&call->binder, "slots", &call->batch.slots, NT_INTEGER_TYPES, NT_HOST_TOO,
                   call->requests, &job->slot_ids);
}

static nextok_error begin_without_slots(nt_call *call, const nextok_settings *settings,
                                        nt_runtime *runtime) {
    const nextok_array *logits = &call->batch.logits;
    nextok_config config = nextok_default_config();
    if (settings->config) {
        NT_TRY(nt_import("config", settings->config, &config, sizeof config));
    }
    if (config.shard) {
        return NT_REFUSE("config.shard is given, but only a sampler takes it");
    }
    if (nt_present(&call->batch.slots)) {
        return NT_REFUSE("slots is given, but only a sampler's calls take it");
    }
    const char *name = nt_source_name(&call->batch);
    NT_TRY(nt_check_array(name, logits, NT_LOGIT_TYPES, logits->device, false));
    if (logits->ndim == 0) {
        return NT_REFUSE(
            "%s has shape [], but must be [vocab], [rows, vocab] or [batch, length, vocab]", name);
    }
    const int64_t columns =
        call->batch.head ? call->batch.head->view.vocab : logits->shape[logits->ndim - 1];
    const int64_t vocab = config.vocab_size ? config.vocab_size : columns;
    NT_TRY(nt_check_range(config.vocab_size ? "vocab_size" : "the vocab_size (the width of logits)",
                          vocab, 1, NEXTOK_MAX_VOCAB));
    NT_TRY(nt_read_fallback_token(&config, (int32_t)vocab, &call->job.fallback_token));
    NT_TRY(nt_choose_runtime(&config, logits->device, runtime));
    call->job.vocab = (int32_t)vocab;
    call->job.ids = (int32_t)vocab;
    call->takes_failures_on = config.fallback_token != NEXTOK_UNSET;
    NT_TRY(nt_failures_of(runtime, &call->job.failures));
    NT_TRY(nt_take_failures(call->job.failures, NEXTOK_ERROR_EARLIER));
    call->job.linear = settings->from_probabilities != 0;
    if (call->job.form.operation == NT_VERIFY) {
        if (call->batch.head) {
            return NT_REFUSE("head is given, but only a sampler's verify takes it");
        }
        if (logits->ndim != 3) {
            return NT_REFUSE("logits has shape %s, but must be [requests, K + 1, vocab]",
                             nt_shape_text(logits).text);
        }
        call->requests = nt_one_axis(logits->shape[0]);
    } else if (nt_present(&call->batch.logits_rows)) {
        NT_TRY(nt_check_array("logits_rows", &call->batch.logits_rows, NT_INTEGER_TYPES,
                              logits->device, true));
        call->requests = nt_one_axis(length_of(&call->batch.logits_rows));
    } else {
        call->requests = (nt_axes){logits->ndim > 1 ? logits->shape[0] : 1,
                                   logits->ndim > 2 ? logits->shape[1] : NT_ONE_AXIS};
    }
    nt_begin_binding(&call->binder, runtime, call->batch.stream);
    call->binder.rows_from = nt_present(&call->batch.logits_rows) ? "logits_rows" : name;
    return NEXTOK_OK;
}

/* Binds the batch and whatever the operation adds to it. */
static nextok_error bind_operation(nt_call *call, const arguments *given) {
    const int64_t inner = call->requests.inner == NT_ONE_AXIS ? 1 : call->requests.inner;
    NT_TRY(nt_check_range("the number of rows", call->requests.outer * inner, 0, INT32_MAX));
    call->job.requests = (int32_t)(call->requests.outer * inner);
    call->job.form.inner = (int32_t)inner;
    call->sources = call->requests;
    call->results = call->requests;
    if (given->operation == NT_PROCESS) {
        if (nt_present(&call->batch.logprobs_counts) || nt_present(&call->batch.logprob_ids)) {
            return NT_REFUSE(
                "logprobs_counts or logprob_ids is given, but process gives no logprobs");
        }
        NT_TRY(nt_bind_batch(call));
        return nt_bind_values(call, given->stage, given->values, given->status);
    }
    nextok_results results = nextok_default_results();
    NT_TRY(nt_import("results", given->results, &results, sizeof results));
    if (nt_present(&results.kept_ids) && given->sampler && nt_is_shard(given->sampler)) {
        return NT_REFUSE("kept_ids is given, but a shard knows only its own part of the kept set");
    }
    call->may_bound = call->batch.head && nt_bounds_know(&call->batch, &results);
    if (given->operation == NT_VERIFY) {
        nextok_drafts drafts = nextok_default_drafts();
        NT_TRY(nt_import("drafts", given->drafts, &drafts, sizeof drafts));
        NT_TRY(nt_bind_drafts(call, &drafts, &results));
    }
    NT_TRY(nt_bind_batch(call));
    if (given->operation == NT_SCORE) {
        NT_TRY(nt_bind(&call->binder, "tokens", given->scored, NT_INTEGER_TYPES,
                       NT_HOST_TOO | NT_SCALAR_TOO, call->requests, &call->job.scored));
    }
    return nt_bind_results(call, &results);
}

/* Follows the step on its stream. */
static nextok_error list_kept_ids(const nt_call *call) {
    const int32_t inner = call->results.inner == NT_ONE_AXIS ? 1 : (int32_t)call->results.inner;
    nt_kept_ids_job job = {
        {(int32_t)call->results.outer * inner, inner}, call->job.outputs.kept_mask, call->kept_ids};
    job.mask.width = NT_CEIL_DIV(call->job.ids, NT_BLOCK);
    nt_venue venue = {.runtime = *call->binder.runtime, .stream = call->batch.stream};
    return nt_train_ops_of(&venue.runtime)->kept_ids(&job, &venue);
}

/* Runs a call that is bound and has rows. */
static nextok_error run_call(nextok_sampler *sampler, nt_call *call) {
    nt_job *job = &call->job;
    const nt_runtime *runtime = call->binder.runtime;
    if (nt_is_on_host(&call->binder, &job->drafts.ends)) {
        job->drafts.order = nt_order_of_ends(&job->drafts);
    }
    if (sampler && nt_given(&job->drafts.logits) && job->drafts.most > 0) {
        NT_TRY(nt_check_range("with draft_logits, requests x K",
                              (int64_t)job->requests * job->drafts.most, 0,
                              nt_most_draft_logits(sampler)));
        job->drafts.softmaxes = sampler->draft_softmaxes;
    }
    if (call->takes_failures_on) {
        job->failures = NULL;
    } else {
        NT_TRY(nt_check_host_data(sampler, call));
    }
    if (sampler && job->may_append) {
        NT_TRY(nt_make_room(sampler, job->drafts.most + 1, NULL, 0, call->batch.stream));
    }
    if (sampler && nt_is_shard(sampler)) {
        NT_TRY(nt_run_on_shard(sampler, call));
    } else if (call->batch.head) {
        NT_TRY(nt_run_with_head(call));
    } else {
        nt_staging staging;
        NT_TRY(nt_finish_binding(&call->binder, &staging));
        NT_TRY(runtime->platform->run_job(runtime, job, &staging, call->batch.stream));
    }
    NT_TRY(nt_given(&call->kept_ids) ? list_kept_ids(call) : NEXTOK_OK);
    return nt_report_own_failures(sampler, runtime->device, job->failures);
}

NT_OUTLINE nextok_error check_and_run(const arguments *given) {
    nt_call call;
    nt_runtime own_runtime;
    call.job = (nt_job){.form.operation = given->operation};
    call.kept_ids = (nt_column){0};
    call.batch = nextok_default_batch();
    call.may_bound = false;
    NT_TRY(nt_import("batch", given->batch, &call.batch, sizeof call.batch));
    if (given->sampler) {
        NT_TRY(begin_with_slots(&call, given->sampler));
        NT_TRY(bind_operation(&call, given));
    } else {
        nextok_settings settings = nextok_default_settings();
        NT_TRY(nt_import("settings", given->settings, &settings, sizeof settings));
        NT_TRY(begin_without_slots(&call, &settings, &own_runtime));
        NT_TRY(bind_operation(&call, given));
        NT_TRY(nt_bind_settings(&call, &settings));
    }
    return call.job.requests > 0 ? run_call(given->sampler, &call) : NEXTOK_OK;
}

static nextok_error run(arguments given) {
    const nt_fp_modes modes = nt_enter_default_modes();
    const nextok_error error = check_and_run(&given);
    nt_restore_modes(modes);
    return error;
}

nextok_error nextok_sampler_sample(nextok_sampler *sampler, const nextok_batch *batch,
                                   const nextok_results *results) {
    NT_TRY(nt_report_earlier_failures(sampler));
    return run((arguments){
        .operation = NT_SAMPLE, .sampler = sampler, .batch = batch, .results = results});
}

nextok_error nextok_sampler_process(nextok_sampler *sampler, const nextok_batch *batch,
                                    nextok_stage stage, nextok_array values, nextok_array status) {
    NT_TRY(nt_report_earlier_failures(sampler));
    return run((arguments){.operation = NT_PROCESS,
                           .sampler = sampler,
                           .batch = batch,
                           .values = &values,
                           .status = &status,
                           .stage = stage});
}

nextok_error nextok_sampler_verify(nextok_sampler *sampler, const nextok_batch *batch,
                                   const nextok_drafts *drafts, const nextok_results *results) {
    NT_TRY(nt_report_earlier_failures(sampler));
    return run((arguments){.operation = NT_VERIFY,
                           .sampler = sampler,
                           .batch = batch,
                           .results = results,
                           .drafts = drafts});
}

nextok_error nextok_sample(const nextok_settings *settings, const nextok_batch *batch,
                           const nextok_results *results) {
    return run((arguments){
        .operation = NT_SAMPLE, .settings = settings, .batch = batch, .results = results});
}

nextok_error nextok_score(const nextok_settings *settings, const nextok_batch *batch,
                          nextok_array tokens, const nextok_results *results) {
    return run((arguments){.operation = NT_SCORE,
                           .settings = settings,
                           .batch = batch,
                           .results = results,
                           .scored = &tokens});
}

nextok_error nextok_verify(const nextok_settings *settings, const nextok_batch *batch,
                           const nextok_drafts *drafts, const nextok_results *results) {
    return run((arguments){.operation = NT_VERIFY,
                           .settings = settings,
                           .batch = batch,
                           .results = results,
                           .drafts = drafts});
}

nextok_error nextok_process(const nextok_settings *settings, const nextok_batch *batch,
                            nextok_stage stage, nextok_array values, nextok_array status) {
    return run((arguments){.operation = NT_PROCESS,
                           .settings = settings,
                           .batch = batch,
                           .values = &values,
                           .status = &status,
                           .stage = stage});
}

/* append and rewind. What is in host memory is checked here; the rest, row by row on the device. */
#include "api/sampler.h"

static nextok_error check_host_slots(nextok_sampler *sampler, const nt_history_job *job) {
    nextok_error error = NEXTOK_OK;
    int32_t checked = 0;
    for (; checked < job->rows; checked++) {
        const int64_t id = nt_integer(&job->slot_ids, nt_row_at(checked, 0));
        error = id == -1 ? NEXTOK_OK : nt_check_slot(sampler, "an entry of slots", id, true);
        error = id == -1 || error ? error : nt_name_slot(sampler, "in slots, slot", id);
        if (error) {
            break;
        }
    }
    for (int32_t row = 0; row < checked; row++) {
        const int64_t id = nt_integer(&job->slot_ids, nt_row_at(row, 0));
        if (id >= 0) {
            sampler->entries[id].named = false;
        }
    }
    return error;
}

static nextok_error bind_rows(nextok_sampler *sampler, const nextok_array *slots,
                              const nextok_array *status, void *stream, nt_binder *binder,
                              nt_history_job *job) {
    NT_TRY(nt_check_pointer("sampler", sampler));
    const nt_axes rows = nt_one_axis(slots->ndim > 0 ? slots->shape[0] : 1);
    *job = (nt_history_job){
        .slots = sampler->slots, .vocab = sampler->vocab, .rows = (int32_t)rows.outer};
    nt_begin_binding(binder, &sampler->runtime, stream);
    binder->rows_from = "slots";
    NT_TRY(nt_bind(binder, "slots", slots, NT_INTEGER_TYPES, NT_HOST_TOO, rows, &job->slot_ids));
    NT_TRY(nt_bind(binder, "status", status, NT_SIGNED_TYPES, NT_OPTIONAL | NT_OUTPUT, rows,
                   &job->status));
    return slots->device == NEXTOK_CPU ? check_host_slots(sampler, job) : NEXTOK_OK;
}

static nextok_error run(nt_binder *binder, const nt_history_job *job) {
    nt_staging staging;
    if (job->rows == 0) {
        return NEXTOK_OK;
    }
    NT_TRY(nt_finish_binding(binder, &staging));
    return binder->runtime->platform->run_history_job(binder->runtime, job, &staging,
                                                      binder->stream);
}

nextok_error nextok_sampler_append(nextok_sampler *sampler, nextok_array slots, nextok_array tokens,
                                   nextok_array status, void *stream) {
    nt_binder binder;
    nt_history_job job;
    NT_TRY(bind_rows(sampler, &slots, &status, stream, &binder, &job));
    if (tokens.ndim == 0) { /* a row's ids are read through a pointer, so none becomes a value */
        tokens.ndim = 1;
        tokens.shape[0] = 1;
        tokens.strides[0] = 1;
    }
    const nt_axes axes = {job.rows, tokens.ndim == 2 ? tokens.shape[1] : NT_ONE_AXIS};
    NT_TRY(nt_bind(&binder, "tokens", &tokens, NT_INTEGER_TYPES, NT_HOST_TOO, axes, &job.tokens));
    job.tokens.width = tokens.ndim == 2 ? (int32_t)axes.inner : 1;
    for (int32_t row = 0; tokens.device == NEXTOK_CPU && row < job.rows; row++) {
        for (int32_t i = 0; i < job.tokens.width; i++) {
            NT_TRY(nt_check_id("tokens", nt_integer(&job.tokens, nt_row_at(row, i)), job.vocab));
        }
    }
    return run(&binder, &job);
}

nextok_error nextok_sampler_rewind(nextok_sampler *sampler, nextok_array slots, nextok_array counts,
                                   nextok_array status, void *stream) {
    nt_binder binder;
    nt_history_job job;
    NT_TRY(bind_rows(sampler, &slots, &status, stream, &binder, &job));
    NT_TRY(nt_bind(&binder, "counts", &counts, NT_INTEGER_TYPES, NT_VALUE_A_ROW,
                   nt_one_axis(job.rows), &job.counts));
    for (int32_t row = 0; counts.device == NEXTOK_CPU && row < job.rows; row++) {
        const int64_t count = nt_integer(&job.counts, nt_row_at(row, 0));
        if (count < 0) {
            return NT_REFUSE("counts holds %" PRId64 ", but must be at least 0", count);
        }
    }
    return run(&binder, &job);
}

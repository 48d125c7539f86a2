/* What a step reports besides its token: the kept set, logprobs, and processed values. */
#ifndef NT_STEP_REPORT_H
#define NT_STEP_REPORT_H

#include "primitives/kept.h"

/* The kept set, where that is the list's first `count` entries. */
NT_INLINE void nt_report_listed(const nt_work *work, int32_t count, const nt_outputs *outputs,
                                nt_at at) {
    if (nt_cluster_leader()) {
        nt_put_integer(&outputs->kept_count, at, 0, count);
    }
    nt_blank_kept_mask(outputs, at, 0);
    nt_group_sync();
    NT_GROUP_FOR(i, nt_given(&outputs->kept_mask) ? count : 0) {
        const int32_t token = nt_key_token(work->list.keys[i]);
        /* A group sets bits only in the words that it has cleared. */
        if ((nt_block_of(token) / NT_GROUP_SIZE & (nt_cluster_size() - 1)) == nt_cluster_rank()) {
            nt_shared_or((uint32_t *)nt_entry(&outputs->kept_mask, at) + nt_block_of(token),
                         nt_token_bit(token));
        }
    }
}

NT_INLINE void nt_report_kept(nt_work *work, const nt_kept *kept, const nt_outputs *outputs,
                              nt_at at) {
    if (kept->listed) {
        nt_report_listed(work, kept->listed, outputs, at);
        return;
    }
    if (nt_given(&outputs->kept_count)) {
        const uint64_t count = nt_sum(work, kept->view, kept->window, nt_count_measure());
        if (nt_cluster_leader()) {
            nt_put_integer(&outputs->kept_count, at, 0, (int32_t)count);
        }
    }
    if (nt_given(&outputs->kept_mask)) {
        nt_write_mask(work, kept->view, kept->window,
                      (uint32_t *)nt_entry(&outputs->kept_mask, at));
        nt_blank_kept_mask(outputs, at, nt_block_count(&work->row));
    }
}

NT_INLINE void nt_report_values(nt_work *work, const nt_kept *kept, const nt_job *job, nt_at at) {
    const float temperature = work->row.state.rules.sampling.temperature;
    nt_rendering rendering = {{nt_count_measure(), 1.0F, 0.0F},
                              job->form.stage == NEXTOK_STAGE_PROBABILITIES};
    if (rendering.probabilities) {
        rendering.softmax = nt_kept_softmax(work, kept, temperature);
    } else if (job->form.stage == NEXTOK_STAGE_KEPT) {
        rendering.softmax.temperature = temperature;
    }
    nt_write_values(work, kept->view, kept->window, rendering, nt_entry(&job->outputs.values, at),
                    job->outputs.values.dtype);
}

/* Summarises the row anew, for a view that the request's summary does not serve. */
NT_OUTLINE nt_kept nt_keep_all_afresh(nt_work *work, nt_view view) {
    for (;; view = nt_infinite_view(view)) {
        nt_kept all = nt_keep_all(work, view);
        nt_summarise_afresh(work, view, NT_WISH_NOTHING);
        nt_find_first(work, &all);
        if (!nt_found_infinite(work, view)) {
            return all;
        }
    }
}

/* The tokens and the softmax that a mode's logprobs describe, given what was drawn from. */
NT_INLINE nt_softmax nt_described(nt_work *work, nt_kept *kept, int32_t mode) {
    nt_softmax softmax;
    float temperature = work->row.state.rules.sampling.temperature;
    if (mode == NEXTOK_LOGPROBS_RAW) {
        *kept = nt_keep_all(work, NT_VIEW_RAW);
        if (nt_raw_softmax(work, &softmax)) {
            return softmax;
        }
        *kept = nt_keep_all_afresh(work, NT_VIEW_RAW);
        temperature = 1.0F;
    } else if (mode == NEXTOK_LOGPROBS_MASKED) {
        *kept = nt_keep_all(work, nt_unedited_view(kept->view));
        temperature = 1.0F;
    } else if (mode == NEXTOK_LOGPROBS_SCALED) {
        *kept = nt_keep_all(work, kept->view | NT_VIEW_UNCUT);
    }
    nt_find_first(work, kept);
    return nt_kept_softmax(work, kept, temperature);
}

NT_OUTLINE void nt_write_id_logprobs(const nt_row *row, nt_view view, nt_window window,
                                     nt_softmax softmax, const nt_outputs *outputs, nt_at at) {
    NT_CLUSTER_FOR(i, outputs->id_logprobs.width) {
        const int32_t id = nt_listed_id(outputs, row, at, i);
        const float value = id < 0 ? -INFINITY : nt_token_value(row, view, id);
        const bool counts = id >= 0 && nt_in_window(window, nt_make_key(value, id));
        nt_put_real(&outputs->id_logprobs, at, i, counts ? nt_logprob(softmax, value) : -INFINITY);
    }
}

/* What logprobs are written from. The list starts with `listed` tokens of the window, which are at
 * least the top n, or all that it has. */
typedef struct nt_description {
    nt_view view;
    nt_window window;
    int32_t listed;
    nt_softmax softmax;
    nt_key key;      /* the token's, which may lie outside the window */
    uint64_t before; /* how many of the window's tokens rank before it */
} nt_description;

/* Fills in the last two fields. */
NT_INLINE void nt_place_token(nt_work *work, int32_t token, const nt_outputs *outputs,
                              nt_description *of) {
    of->key = nt_make_key(nt_token_value(&work->row, of->view, token), token);
    const bool counts = nt_in_window(of->window, of->key);
    of->before =
        (uint64_t)(counts ? nt_list_down_to(&work->list, of->listed, of->key + 1) : of->listed);
    if (NT_RARELY(of->before == (uint64_t)of->listed && nt_given(&outputs->rank)) &&
        !(of->view == NT_VIEW_RAW && nt_count_raw_before(work, token, &of->before))) {
        const nt_window earlier = counts ? nt_window_before(of->window, of->key) : of->window;
        of->before = nt_sum(work, of->view, earlier, nt_count_measure());
    }
}

/* The token's own logprob and rank. */
NT_INLINE void nt_write_logprob(const nt_description *of, const nt_outputs *outputs, nt_at at) {
    if (nt_cluster_leader()) {
        const nt_softmax softmax = nt_reported(outputs, of->softmax);
        const bool counts = nt_in_window(of->window, of->key);
        nt_put_real(&outputs->logprob, at, 0,
                    counts ? nt_logprob(softmax, nt_key_value(of->key)) : -INFINITY);
        nt_put_integer(&outputs->rank, at, 0, (int32_t)of->before + 1);
    }
}

NT_INLINE void nt_write_logprobs(const nt_work *work, const nt_description *of,
                                 const nt_outputs *outputs, nt_at at) {
    const nt_softmax softmax = nt_reported(outputs, of->softmax);
    nt_put_top(outputs, at, work->list.keys, NT_MIN(of->listed, work->row.top_count), softmax);
    nt_write_logprob(of, outputs, at);
    if (NT_RARELY(outputs->id_logprobs.width)) {
        nt_write_id_logprobs(&work->row, of->view, of->window, softmax, outputs, at);
    }
}

NT_INLINE void nt_report_logprobs(nt_work *work, nt_kept kept, int32_t token, const nt_job *job,
                                  nt_at at) {
    const nt_outputs *outputs = &job->outputs;
    if (work->row.top_count < 0) {
        nt_blank_logprobs(outputs, at);
        return;
    }
    const nt_softmax softmax = nt_described(work, &kept, nt_logprobs_mode_of(job, &work->row));
    if (nt_given(&outputs->entropy)) {
        const uint64_t moment = nt_kept_sum(work, &kept, nt_moment_measure(softmax.mass));
        if (nt_cluster_leader()) {
            nt_put_real(&outputs->entropy, at, 0, nt_entropy(softmax, moment));
        }
    }
    const int32_t width = work->row.top_count;
    const int32_t listed =
        width > 0 && !kept.listed ? nt_keep_count(work, kept, width).listed : kept.listed;
    nt_description described = {kept.view, kept.window, listed, softmax, 0, 0};
    nt_place_token(work, token, outputs, &described);
    nt_write_logprobs(work, &described, outputs, at);
}

NT_INLINE bool nt_describe_raw_at_once(nt_work *work, int32_t token, const nt_job *job,
                                       nt_description *of) {
    of->view = NT_VIEW_RAW;
    of->window = nt_live_window(&work->row);
    of->listed = 0;
    if (job->form.wants_kept ||
        !nt_list_raw_at_once(work, work->row.top_count, &of->softmax, &of->listed)) {
        return false;
    }
    nt_place_token(work, token, &job->outputs, of);
    return true;
}

/* What RL rollouts ask for. Listed ids are left out, since they would read the slot. */
NT_INLINE bool nt_describe_kept_at_once(nt_work *work, nt_choice choice, int32_t token,
                                        const nt_job *job, nt_description *of) {
    const bool needs_list = job->form.wants_kept || work->row.top_count > 0;
    return job->form.wants_logprobs && job->form.logprobs_mode == NEXTOK_LOGPROBS_PROCESSED &&
           !work->row.state.rules.sampling.greedy && token == nt_key_token(choice.chosen) &&
           !job->outputs.id_logprobs.width && (choice.kept.listed || !needs_list) &&
           nt_weigh_kept_at_once(work, choice, &of->softmax, &of->before);
}

/* The common reports, where the back end has a shortcut for them. */
NT_INLINE bool nt_report_at_once(nt_work *work, nt_choice choice, int32_t token, const nt_job *job,
                                 nt_at at) {
    const nt_outputs *outputs = &job->outputs;
    nt_description described = {choice.kept.view,   choice.kept.window, choice.kept.listed,
                                nt_certainty(0.0F), choice.chosen,      0};
    if (nt_given(&outputs->entropy) || work->row.top_count < 0 ||
        !(job->form.wants_raw ? nt_describe_raw_at_once(work, token, job, &described)
                              : nt_describe_kept_at_once(work, choice, token, job, &described))) {
        return false;
    }
    if (job->form.wants_kept) {
        nt_report_listed(work, described.listed, outputs, at);
    }
    nt_write_logprobs(work, &described, outputs, at);
    return true;
}

#endif

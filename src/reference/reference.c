/* docs/step.md written plainly: edit every token, sort them all, cut, and race all that are left.
 */
#define NT_WHOLE_ROWS_ONLY

#include <stdlib.h>

#include "core/request.h"
#include "host/kernel.h"
#include "reference/cuts.h"
#include "reference/tally.h"

struct nt_work {
    nt_row row;
    nt_tally *tallies; /* by token */
    nt_key *keys;
    nt_key *adapted_keys;
};

static int by_rank(const void *a, const void *b) {
    return *(const nt_key *)a > *(const nt_key *)b ? -1 : 1;
}

static ranking rank_view(nt_work *work, nt_view view) {
    const nt_row *row = &work->row;
    ranking ranked = {work->keys, 0, 0};
    for (int32_t token = 0; token < row->vocab; token++) {
        const nt_tally tally = work->tallies[token];
        if (!(nt_allowed_word(row, view, token / NT_BLOCK) & nt_token_bit(token)) ||
            ((view & NT_VIEW_BANS) && nt_tally_bans(tally, view))) {
            continue;
        }
        const float logit = nt_load_element(row->logits, row->dtype, token);
        float value = nt_plain_value(row, view, logit);
        if (value > -INFINITY && (view & NT_VIEW_EDITS)) {
            value = nt_edited(&row->state.rules.editing, tally, value);
        }
        if (nt_in_window(nt_live_window(row), nt_make_key(value, token))) {
            work->keys[ranked.count++] = nt_make_key(value, token);
        }
        ranked.status |= nt_logit_status(logit);
    }
    qsort(work->keys, (size_t)ranked.count, sizeof *work->keys, by_rank);
    return ranked;
}

static ranking rank_tokens(nt_work *work, nt_view view) {
    const ranking ranked = rank_view(work, view);
    return ranked.status & NEXTOK_STATUS_INF ? rank_view(work, nt_infinite_view(view)) : ranked;
}

/* The token's index, or the count if it is not there. */
static int32_t index_of(ranking ranked, int32_t token) {
    int32_t index = 0;
    while (index < ranked.count && nt_key_token(ranked.keys[index]) != token) {
        index++;
    }
    return index;
}

static ranking cut(nt_row *row, ranking ranked) {
    const nt_rules *rules = &row->state.rules;
    uint64_t plan = rules->sampling.shaped ? rules->shaping.cuts : rules->sampling.cuts;
    for (; plan; plan = NT_PLAN_REST(plan)) {
        ranked = nt_reference_cut(row, ranked, (uint32_t)NT_PLAN_STEP(plan));
    }
    return ranked;
}

/* Ranks the kept tokens by adaptive-p's values, which are drawn from at temperature 1. */
static ranking adapt(nt_work *work, ranking kept) {
    nt_state *state = &work->row.state;
    const nt_softmax softmax = softmax_of(&work->row, kept, state->rules.sampling.temperature);
    const float aim = nt_adaptive_aim(&state->rules.shaping, state->feedback);
    for (int32_t i = 0; i < kept.count; i++) {
        const float value = nt_adaptive_score(aim, nt_probability(softmax, value_at(kept, i)));
        work->adapted_keys[i] = nt_make_key(value, nt_key_token(kept.keys[i]));
    }
    qsort(work->adapted_keys, (size_t)kept.count, sizeof(nt_key), by_rank);
    nt_set_temperature(&state->rules.sampling, 1.0F);
    kept.keys = work->adapted_keys;
    return kept;
}

static void steer(nt_row *row, ranking kept, float temperature, int32_t token) {
    const nt_rules *rules = &row->state.rules;
    const float value = value_at(kept, index_of(kept, token));
    const nt_softmax softmax =
        rules->sampling.greedy ? nt_certainty(value) : softmax_of(row, kept, temperature);
    row->next_feedback = nt_steered(&rules->shaping, row->state.feedback, softmax, value);
}

/* -1 if nobody enters. */
static int32_t race_all(const nt_row *row, ranking kept, nt_draw draw) {
    const nt_race race = nt_row_race(row, draw);
    nt_entrant best = nt_nobody();
    for (int32_t i = 0; i < kept.count; i++) {
        const nt_block_noise block =
            nt_noise_of_block(race.noise, nt_key_token(kept.keys[i]) / NT_BLOCK);
        const nt_entrant entrant = nt_enter(&race, kept.keys[i], block);
        best = nt_beats(entrant, best) ? entrant : best;
    }
    return best.key ? nt_key_token(best.key) : -1;
}

static int32_t draw_against_draft(nt_row *row, ranking kept, int32_t draft) {
    int32_t token = -1;
    if (draft >= 0) {
        row->residual.softmax = softmax_of(row, kept, row->state.rules.sampling.temperature);
        const int32_t index = index_of(kept, draft);
        const bool accepted = index < kept.count && nt_accepts(row, draft, value_at(kept, index));
        token = accepted ? draft : race_all(row, kept, NT_DRAW_RESIDUAL);
    }
    return token >= 0 ? token : race_all(row, kept, NT_DRAW_FRESH);
}

static int32_t choose(nt_row *row, const nt_job *job, ranking kept, int32_t proposal) {
    if (job->form.task == NT_SCORE) {
        return proposal;
    }
    if (job->form.task == NT_PROCESS || row->state.rules.sampling.greedy) {
        return nt_key_token(kept.keys[0]);
    }
    return nt_given(&job->drafts.probs) ? draw_against_draft(row, kept, proposal)
                                        : race_all(row, kept, NT_DRAW_PLAIN);
}

static void write_values(const nt_row *row, const nt_job *job, nt_at at, ranking kept) {
    const float temperature =
        job->form.stage == NEXTOK_STAGE_EDITED ? 1.0F : row->state.rules.sampling.temperature;
    const nt_rendering rendering = {softmax_of(row, kept, temperature),
                                    job->form.stage == NEXTOK_STAGE_PROBABILITIES};
    nt_blank_outputs(job, at);
    for (int32_t i = 0; i < kept.count; i++) {
        nt_store_element(nt_entry(&job->outputs.values, at), job->outputs.values.dtype,
                         nt_key_token(kept.keys[i]), nt_rendered(rendering, value_at(kept, i)));
    }
}

static void write_kept(const nt_outputs *outputs, nt_at at, ranking kept) {
    nt_put_integer(&outputs->kept_count, at, 0, kept.count);
    nt_blank_kept_mask(outputs, at, 0);
    for (int32_t i = 0; nt_given(&outputs->kept_mask) && i < kept.count; i++) {
        const int32_t token = nt_key_token(kept.keys[i]);
        ((uint32_t *)nt_entry(&outputs->kept_mask, at))[token / NT_BLOCK] |= nt_token_bit(token);
    }
}

static void write_logprobs(const nt_outputs *outputs, nt_at at, ranking ranked, nt_softmax softmax,
                           int32_t token) {
    const int32_t index = index_of(ranked, token);
    const int32_t listed = NT_MIN(ranked.count, outputs->top_tokens.width);
    nt_put_real(&outputs->logprob, at, 0,
                index < ranked.count ? nt_logprob(softmax, value_at(ranked, index)) : -INFINITY);
    nt_put_integer(&outputs->rank, at, 0, index + 1);
    nt_put_real(&outputs->entropy, at, 0, entropy_of(ranked, softmax));
    for (int32_t i = 0; i < listed; i++) {
        nt_put_integer(&outputs->top_tokens, at, i, nt_key_token(ranked.keys[i]));
        nt_put_real(&outputs->top_logprobs, at, i, nt_logprob(softmax, value_at(ranked, i)));
    }
    nt_blank_top(outputs, at, listed);
}

NT_INLINE nt_verdict nt_decide(nt_work *work, nt_row *row, const nt_job *job, nt_form form,
                               nt_at result, int32_t proposal) {
    const nt_sampling *sampling = &row->state.rules.sampling;
    nt_reference_tally(row, work->tallies);
    nt_view view = nt_full_view(row);
    ranking all = rank_tokens(work, view);
    if (all.count == 0) {
        view &= ~NT_VIEW_NO_STOPS;
        all = rank_tokens(work, view);
    }
    nt_verdict verdict = {-1, all.status};
    if (all.count == 0) {
        return verdict;
    }

    const uint32_t steering = sampling->shaped ? row->state.rules.shaping.steering : 0;
    const ranking left = cut(row, all);
    const float scale = sampling->temperature;
    const ranking kept = steering == NT_ADAPTIVE_P && !sampling->greedy ? adapt(work, left) : left;
    ranking drawn_from = kept;
    drawn_from.count = sampling->greedy ? 1 : kept.count;
    verdict.token = choose(row, job, kept, proposal);
    if (steering) {
        steer(row, left, scale, verdict.token);
    }

    if (form.task == NT_PROCESS) {
        const ranking by_stage[] = {kept, all, drawn_from};
        write_values(row, job, result, by_stage[form.stage]);
    }
    write_kept(&job->outputs, result, drawn_from);
    if (form.wants_logprobs) {
        ranking described = form.logprobs_mode == NEXTOK_LOGPROBS_PROCESSED ? drawn_from : all;
        float temperature =
            form.logprobs_mode == NEXTOK_LOGPROBS_PROCESSED ? sampling->temperature : scale;
        if (form.logprobs_mode == NEXTOK_LOGPROBS_RAW ||
            form.logprobs_mode == NEXTOK_LOGPROBS_MASKED) {
            const bool raw = form.logprobs_mode == NEXTOK_LOGPROBS_RAW;
            described = rank_tokens(work, raw ? NT_VIEW_RAW : view & ~NT_VIEW_EDITS);
            temperature = 1.0F;
        }
        write_logprobs(&job->outputs, result, described, softmax_of(row, described, temperature),
                       verdict.token);
    }
    return verdict;
}

NT_INLINE void nt_expect_logits(const nt_job *job, nt_at source) {
    (void)job;
    (void)source;
}

static size_t scratch_size(int32_t vocab) {
    return (size_t)vocab * (2 * sizeof(nt_key) + sizeof(nt_tally));
}

static void run_request(const nt_job *job, int32_t request, int64_t slot_id, bool repeated,
                        void *scratch) {
    nt_work work = {.keys = scratch};
    work.adapted_keys = work.keys + job->vocab;
    work.tallies = (nt_tally *)(work.adapted_keys + job->vocab);
    nt_run_request(&work, &work.row, job, job->form, request, slot_id, repeated);
}

const nt_kernel nt_reference_kernel = {scratch_size, run_request};

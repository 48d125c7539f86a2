#include "bench.h"

#include <math.h>
#include <stdlib.h>

enum {
    ROTATED_BYTES = 150 << 20, /* three times an H100's L2 */
    SINGLE_ROW_BUFFERS = 16,
    MAX_BUFFERS = 64,
    GPU_LAPS = 4, /* times that a graph goes round the buffers */
    TOP_N = 5,
    CHECKED_ROWS = 3,
    PERCENT_ACCEPTED = 70,
};

void require_ok(nextok_error error) {
    if (error != NEXTOK_OK) {
        bench_fail("nextok refused a call", nextok_last_error());
    }
}

/* ---- Views of the stage's memory ---- */

static nextok_array integers(const stage *s, const int32_t *base, int batch, int length) {
    return nextok_vector(base + (size_t)batch * s->rows, NEXTOK_I32, s->config.platform->device,
                         length);
}

static nextok_array matrix(const stage *s, const void *data, nextok_dtype dtype, int rows,
                           int columns) {
    return nextok_matrix(data, dtype, s->config.platform->device, rows, columns);
}

static int requests(const stage *s) {
    return s->playing->group->call == CALL_VERIFY ? s->rows / (DRAFTS + 1) : s->rows;
}

static bool has_mask(const bench_case *c) {
    return c->settings.allowed > 0 || workload_member(c, 0)->settings.allowed > 0;
}

static float *draft_probs(const stage *s, int buffer) {
    return s->draft_probs + (size_t)buffer * requests(s) * DRAFTS * s->vocab;
}

static nextok_batch batch_of(const stage *s, int step) {
    int buffer = step % s->buffers;
    size_t first = (size_t)buffer * s->rows;
    int words = mask_words(s->vocab);
    nextok_batch batch = nextok_default_batch();
    batch.stream = s->config.platform->stream();
    batch.logits = matrix(s, s->logits + first * s->row_bytes, s->config.dtype, s->rows, s->vocab);
    if (s->playing->group->call != CALL_SCORE) {
        batch.slots = integers(s, s->slots, buffer, requests(s));
    }
    if (has_mask(s->playing)) {
        batch.mask = matrix(s, s->mask + first * words, NEXTOK_U32, s->rows, words);
    }
    if (s->playing->settings.row_arrays) {
        batch.mask_rows = integers(s, s->mask_rows, 0, s->rows);
        batch.append = integers(s, s->appends, 0, s->rows);
        batch.positions = nextok_vector(s->positions, NEXTOK_I64, batch.logits.device, s->rows);
    }
    return batch;
}

static nextok_config config_of(const stage *s) {
    nextok_config config = nextok_default_config();
    config.vocab_size = s->vocab;
    config.slots = s->slot_count;
    config.max_history = s->max_history;
    config.device = s->config.platform->device;
    config.backend = s->config.backend;
    config.threads = s->config.threads;
    return config;
}

/* The caller frees the copy. */
static void *download(const stage *s, const void *words, size_t count) {
    void *copy = bench_alloc(count * 4);
    s->config.platform->copy(copy, words, count * 4);
    return copy;
}

/* ---- Making and loading ---- */

static stage shape_for(const stage_config *config, const bench_case *c, int rows) {
    stage s = {.config = *config, .rows = rows, .vocab = c->vocab};
    s.row_bytes = (size_t)c->vocab * (config->dtype == NEXTOK_F32 ? 4 : 2);
    size_t buffers = ROTATED_BYTES / (rows * s.row_bytes) + 1;
    s.buffers = rows == 1 ? SINGLE_ROW_BUFFERS : buffers > MAX_BUFFERS ? MAX_BUFFERS : (int)buffers;
    s.steps = s.buffers * (config->platform->device == NEXTOK_CPU ? 1 : GPU_LAPS);
    s.max_history = 8192;
    while (s.max_history < c->settings.history + s.steps ||
           s.max_history < workload_member(c, 0)->settings.history + s.steps) {
        s.max_history *= 4;
    }
    /* A real history belongs to one row of logits, so there every row of every buffer has a slot.
     */
    s.slot_count = c->group->call == CALL_SCORE ? 1 : c->group->model ? rows * s.buffers : rows;
    return s;
}

/* Entry i is first + i % period. */
static int32_t *upload_cycle(const stage *s, size_t count, int32_t first, int32_t period) {
    int32_t *values = bench_alloc(count * 4);
    for (size_t i = 0; i < count; i++) {
        values[i] = first + (int32_t)(i % period);
    }
    int32_t *uploaded = s->config.platform->alloc(count * 4);
    s->config.platform->copy(uploaded, values, count * 4);
    free(values);
    return uploaded;
}

static stage *stage_create(const stage *shape) {
    stage *s = bench_alloc(sizeof *s);
    *s = *shape;
    void *(*alloc)(size_t) = s->config.platform->alloc;
    size_t rows = (size_t)s->buffers * s->rows;
    size_t result_bytes = (size_t)s->steps * s->rows * 4;
    s->logits = alloc(rows * s->row_bytes);
    s->slots = upload_cycle(s, rows, 0, s->slot_count);
    s->mask_rows = upload_cycle(s, s->rows, 0, s->rows);
    s->appends = upload_cycle(s, s->rows, 1, 1);
    s->positions = alloc((size_t)s->rows * 8);
    s->given = alloc(result_bytes);
    s->tokens = alloc(result_bytes);
    s->status = alloc(result_bytes);
    s->rank = alloc(result_bytes);
    s->accepted = alloc(result_bytes);
    s->logprob = alloc(result_bytes);
    s->top_tokens = alloc(result_bytes * TOP_N);
    s->top_logprobs = alloc(result_bytes * TOP_N);

    nextok_config config = config_of(s);
    require_ok(nextok_sampler_create(&config, &s->sampler));
    return s;
}

void stage_destroy(stage *s) {
    if (!s) {
        return;
    }
    s->config.platform->forget(s);
    nextok_sampler_destroy(s->sampler);
    void *memory[] = {s->logits,    s->mask,       s->slots,        s->draft_probs,
                      s->given,     s->tokens,     s->status,       s->accepted,
                      s->logprob,   s->top_tokens, s->top_logprobs, s->rank,
                      s->mask_rows, s->appends,    s->positions,    s->kept_mask};
    for (size_t i = 0; i < sizeof memory / sizeof *memory; i++) {
        s->config.platform->release(memory[i]);
    }
    free(s);
}

/* Rounds to nearest even. The workload has no NaN, and nothing that overflows f16. */
static void narrow(const float *values, int count, nextok_dtype dtype, uint16_t *out) {
    int dropped = dtype == NEXTOK_BF16 ? 16 : 13;
    float rebias = dtype == NEXTOK_BF16 ? 1.0F : 0x1p-112F;
    for (int i = 0; i < count; i++) {
        float magnitude = fabsf(values[i]) * rebias;
        uint32_t bits;
        memcpy(&bits, &magnitude, sizeof bits);
        bits = (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
        out[i] = (uint16_t)(bits | (values[i] < 0 ? 0x8000 : 0));
    }
}

static void make_logits(const stage *s, int row, void *out, float *scratch) {
    workload_logits(s->playing, row, s->config.dtype == NEXTOK_F32 ? out : scratch);
    if (s->config.dtype != NEXTOK_F32) {
        narrow(scratch, s->vocab, s->config.dtype, out);
    }
}

static void make_mask(const stage *s, int row, void *out, float *scratch) {
    (void)scratch;
    workload_mask(s->playing, row, out);
}

/* Uploads the distinct rows, then doubles them until the buffers are full. */
static void fill(const stage *s, void *memory, size_t row_bytes,
                 void (*make)(const stage *, int, void *, float *)) {
    char *rows = memory;
    size_t total = (size_t)s->buffers * s->rows;
    size_t done = 0;
    float *scratch = bench_alloc((size_t)s->vocab * sizeof *scratch);
    void *row = bench_alloc(row_bytes);
    for (; done < total && done < (size_t)s->playing->distinct_rows; done++) {
        make(s, (int)done, row, scratch);
        s->config.platform->copy(rows + done * row_bytes, row, row_bytes);
    }
    for (; done < total; done *= 2) {
        size_t count = done < total - done ? done : total - done;
        s->config.platform->copy(rows + done * row_bytes, rows, count * row_bytes);
    }
    free(row);
    free(scratch);
}

/* Plays a draft model: draws tokens from rows of each buffer, and keeps its probabilities. */
static void draw_given_tokens(stage *s) {
    const bench_case *c = s->playing;
    bool drafting = c->group->call == CALL_VERIFY;
    int count = drafting ? requests(s) * DRAFTS : s->rows;
    int32_t *logits_rows = bench_alloc((size_t)count * 4);
    for (int i = 0; i < count; i++) {
        logits_rows[i] = drafting ? i + i / DRAFTS : i;
    }
    /* A draft model that is hotter than the target is accepted about as often as real ones. */
    float temperature = c->settings.temperature * (c->group->agreeable ? 1.0F : 1.5F);
    nextok_config config = config_of(s);
    nextok_settings settings = nextok_default_settings();
    settings.config = &config;
    settings.temperature = nextok_scalar(&temperature, NEXTOK_F32);
    settings.top_k = nextok_scalar(&c->settings.top_k, NEXTOK_I32);
    if (c->settings.top_p > 0) {
        settings.top_p = nextok_scalar(&c->settings.top_p, NEXTOK_F32);
    }
    settings.spread_seed = 1;
    for (int step = 0; step < s->steps; step++) {
        nextok_batch batch = batch_of(s, step);
        batch.slots = (nextok_array){0};
        if (drafting) {
            batch.logits_rows = nextok_vector(logits_rows, NEXTOK_I32, NEXTOK_CPU, count);
        }
        settings.seed = batch.positions = nextok_scalar(&step, NEXTOK_I32);
        nextok_results results = nextok_default_results();
        results.tokens = integers(s, s->given, step, count);
        require_ok(nextok_sample(&settings, &batch, &results));
        if (drafting && step < s->buffers) {
            require_ok(nextok_process(&settings, &batch, NEXTOK_STAGE_PROBABILITIES,
                                      matrix(s, draft_probs(s, step), NEXTOK_F32, count, s->vocab),
                                      (nextok_array){0}));
        }
    }
    free(logits_rows);
}

static void pick_given_tokens(stage *s) {
    size_t count = (size_t)s->steps * s->rows;
    int32_t *tokens = bench_alloc(count * 4);
    for (size_t i = 0; i < count; i++) {
        tokens[i] = s->playing->group->repeats ? REPEATED_TOKEN
                                               : (int32_t)(bench_hash(i) % (uint64_t)s->vocab);
    }
    s->config.platform->copy(s->given, tokens, count * 4);
    free(tokens);
}

static bool same_shape(const stage *a, const stage *b) {
    return a->rows == b->rows && a->vocab == b->vocab && a->max_history == b->max_history &&
           a->slot_count == b->slot_count;
}

static bool same_logits(const bench_case *a, const bench_case *b) {
    return a->group->logits == b->group->logits && a->group->logits != LOGITS_MIXED &&
           workload_member(a, 0)->group->logits == workload_member(b, 0)->group->logits;
}

void stage_load(stage **place, const stage_config *config, const bench_case *c, int rows) {
    stage shape = shape_for(config, c, rows);
    if (!*place || !same_shape(*place, &shape)) {
        stage_destroy(*place);
        *place = stage_create(&shape);
    }
    stage *s = *place;
    const bench_case *last = s->playing;
    s->playing = c;
    if (!last || !same_logits(last, c)) {
        fill(s, s->logits, s->row_bytes, make_logits);
    }
    if (has_mask(c)) {
        size_t row_bytes = (size_t)mask_words(s->vocab) * 4;
        if (!s->mask) {
            s->mask = config->platform->alloc((size_t)s->buffers * rows * row_bytes);
        }
        fill(s, s->mask, row_bytes, make_mask);
    }
    if (c->settings.kept && !s->kept_mask) {
        s->kept_mask = config->platform->alloc((size_t)rows * mask_words(s->vocab) * 4);
    }
    if (c->group->draft_probs && !s->draft_probs) {
        s->draft_probs = config->platform->alloc((size_t)s->buffers * rows * s->vocab * 4);
    }
    if (c->group->draft_probs || (c->group->call == CALL_SCORE && c->group->agreeable)) {
        draw_given_tokens(s);
    } else if (c->group->call == CALL_SCORE || c->group->repeats) {
        pick_given_tokens(s);
    }
}

/* ---- Playing ---- */

static void set_other_samplers(nextok_params *params, const bench_case *c) {
    const bench_settings *s = &c->settings;
    params->typical_p = s->typical_p > 0 ? s->typical_p : 1;
    params->top_n_sigma = s->top_n_sigma;
    params->epsilon_cutoff = s->epsilon;
    params->eta_cutoff = s->eta;
    params->top_h = s->top_h;
    params->xtc_probability = s->xtc;
    params->min_keep = s->min_keep;
    params->dynatemp_range = s->dynatemp;
    params->mirostat_tau = s->mirostat;
    params->adaptive_target = s->adaptive > 0 ? s->adaptive : -1;
    params->dry_multiplier = s->dry;
    params->no_repeat_ngram_size = s->ngram;
    params->bad_words = workload_bad_words(c);
    params->bad_words_length = (size_t)s->bad_words * BAD_WORD_LENGTH;
}

static nextok_params params_of(const bench_case *c, int slot, int round) {
    const bench_settings *settings = &workload_member(c, slot)->settings;
    nextok_params params = nextok_default_params();
    params.temperature = settings->temperature;
    params.top_k = settings->top_k;
    params.top_p = settings->top_p > 0 ? settings->top_p : 1;
    params.min_p = settings->min_p;
    params.repetition_penalty = settings->repetition > 0 ? settings->repetition : 1;
    params.frequency_penalty = settings->frequency;
    params.presence_penalty = settings->presence;
    params.logit_bias = workload_bias(c, slot);
    params.logit_bias_count = settings->biases;
    params.convention =
        settings->llama_order ? NEXTOK_CONVENTION_LLAMA_CPP : NEXTOK_CONVENTION_VLLM;
    set_other_samplers(&params, workload_member(c, slot));
    params.has_seed = true;
    params.seed = (uint64_t)round << 32 | (uint64_t)slot;
    return params;
}

static void start_slots(stage *s, int round) {
    nextok_params *params = bench_alloc(s->slot_count * sizeof *params);
    nextok_request *list = bench_alloc(s->slot_count * sizeof *list);
    for (int slot = 0; slot < s->slot_count; slot++) {
        bench_history h = workload_history(s->playing, slot);
        params[slot] = params_of(s->playing, slot, round);
        list[slot] = nextok_default_request();
        list[slot].slot = slot;
        list[slot].params = &params[slot];
        list[slot].prompt = nextok_vector(h.tokens, NEXTOK_I32, NEXTOK_CPU, h.prompt);
        list[slot].output = nextok_vector(h.tokens + h.prompt, NEXTOK_I32, NEXTOK_CPU, h.output);
    }
    require_ok(nextok_sampler_start(s->sampler, list, s->slot_count, s->config.platform->stream()));
    free(list);
    free(params);
}

static int planned_acceptance(const stage *s, int step, int request) {
    uint64_t key = ((uint64_t)step * s->rows + request) * DRAFTS;
    int accepted = 0;
    while (accepted < DRAFTS &&
           (s->playing->group->agreeable || bench_hash(key + accepted) % 100 < PERCENT_ACCEPTED)) {
        accepted++;
    }
    return accepted;
}

/* Decodes a step plainly to learn which drafts verify will accept, and spoils the others. */
static void decode_drafts(stage *s, int step) {
    int count = requests(s);
    int32_t *drafts = bench_alloc((size_t)count * DRAFTS * 4);
    int32_t *rows = bench_alloc((size_t)count * 4);
    bool *appends = bench_alloc(count);
    for (int depth = 0; depth <= DRAFTS; depth++) {
        for (int i = 0; i < count; i++) {
            rows[i] = i * (DRAFTS + 1) + depth;
            appends[i] = depth <= planned_acceptance(s, step, i);
        }
        nextok_batch batch = batch_of(s, step);
        batch.logits_rows = nextok_vector(rows, NEXTOK_I32, NEXTOK_CPU, count);
        if (batch.mask.data) {
            batch.mask_rows = batch.logits_rows;
        }
        batch.append = nextok_vector(appends, NEXTOK_BOOL, NEXTOK_CPU, count);
        nextok_results results = nextok_default_results();
        results.tokens = integers(s, s->tokens, step, count);
        require_ok(nextok_sampler_sample(s->sampler, &batch, &results));
        int32_t *tokens = download(s, results.tokens.data, count);
        for (int i = 0; i < count && depth < DRAFTS; i++) {
            drafts[i * DRAFTS + depth] =
                (tokens[i] + (depth >= planned_acceptance(s, step, i))) % s->vocab;
        }
        free(tokens);
    }
    s->config.platform->copy(s->given + (size_t)step * s->rows, drafts, (size_t)count * DRAFTS * 4);
    free(appends);
    free(rows);
    free(drafts);
}

static bool has_planned_drafts(const stage *s) {
    return s->playing->group->call == CALL_VERIFY && !s->playing->group->draft_probs;
}

void stage_restart(stage *s, int round) {
    if (has_planned_drafts(s)) {
        start_slots(s, round);
        for (int step = 0; step < s->steps; step++) {
            decode_drafts(s, step);
        }
    }
    start_slots(s, round);
}

static void verify(stage *s, int step, const nextok_batch *batch, nextok_results *results) {
    int count = requests(s);
    size_t first = (size_t)step * s->rows;
    nextok_drafts drafts = nextok_default_drafts();
    drafts.tokens = matrix(s, s->given + first, NEXTOK_I32, count, DRAFTS);
    drafts.accepted = integers(s, s->accepted, step, count);
    if (s->playing->group->draft_probs) {
        drafts.probs = (nextok_array){
            draft_probs(s, step % s->buffers), NEXTOK_F32,
            s->config.platform->device,        3,
            {count, DRAFTS, s->vocab},         {(int64_t)DRAFTS * s->vocab, s->vocab, 1}};
    }
    results->tokens = matrix(s, s->tokens + first, NEXTOK_I32, count, DRAFTS + 1);
    require_ok(nextok_sampler_verify(s->sampler, batch, &drafts, results));
}

/* The token drawn would end the repetition, so the repeated one is appended in its place. */
static void sample(stage *s, int step, nextok_batch *batch, nextok_results *results) {
    static const bool NEVER = false;
    bool repeats = s->playing->group->repeats;
    if (repeats) {
        batch->append = nextok_scalar(&NEVER, NEXTOK_BOOL);
    }
    results->tokens = integers(s, s->tokens, step, s->rows);
    require_ok(nextok_sampler_sample(s->sampler, batch, results));
    if (repeats) {
        require_ok(nextok_sampler_append(s->sampler, batch->slots,
                                         integers(s, s->given, step, s->rows), (nextok_array){0},
                                         batch->stream));
    }
}

static bool has_logprobs(const stage *s) {
    return s->playing->settings.logprobs || s->playing->group->call == CALL_SCORE;
}

void stage_step(stage *s, int step) {
    size_t first = (size_t)step * s->rows;
    nextok_batch batch = batch_of(s, step);
    nextok_results results = nextok_default_results();
    results.status = integers(s, s->status, step, requests(s));
    bool processed = s->playing->settings.processed;
    results.logprobs_mode = processed ? NEXTOK_LOGPROBS_PROCESSED : NEXTOK_LOGPROBS_RAW;
    if (has_logprobs(s) || processed) {
        results.logprob =
            nextok_vector(s->logprob + first, NEXTOK_F32, batch.logits.device, s->rows);
    }
    if (s->playing->settings.kept) {
        results.kept_mask = matrix(s, s->kept_mask, NEXTOK_U32, s->rows, mask_words(s->vocab));
    }
    if (has_logprobs(s)) {
        results.rank = integers(s, s->rank, step, s->rows);
    }
    if (s->playing->settings.logprobs) {
        results.top_tokens = matrix(s, s->top_tokens + first * TOP_N, NEXTOK_I32, s->rows, TOP_N);
        results.top_logprobs =
            matrix(s, s->top_logprobs + first * TOP_N, NEXTOK_F32, s->rows, TOP_N);
    }
    if (s->playing->group->call == CALL_VERIFY) {
        verify(s, step, &batch, &results);
    } else if (s->playing->group->call == CALL_SCORE) {
        nextok_config config = config_of(s);
        nextok_settings settings = nextok_default_settings();
        settings.config = &config;
        require_ok(nextok_score(&settings, &batch, integers(s, s->given, step, s->rows), &results));
    } else {
        sample(s, step, &batch, &results);
    }
}

/* ---- Checking ---- */

static bool is_raw_logprob(const stage *s, int row, int token, float logprob) {
    float *logits = bench_alloc((size_t)s->vocab * sizeof *logits);
    workload_logits(s->playing, row, logits);
    double mass = 0;
    for (int t = 0; t < s->vocab; t++) {
        mass += exp((double)logits[t] - logits[token]);
    }
    double rounding = s->config.dtype == NEXTOK_F32 ? 1e-3 : 0.2 + fabsf(logits[token]) / 100;
    free(logits);
    return fabs(logprob + log(mass)) < rounding;
}

/* A few rows of the first step, against the workload's own arithmetic. */
static bool first_step_is_valid(const stage *s) {
    bool scoring = s->playing->group->call == CALL_SCORE;
    int32_t *tokens = download(s, scoring ? s->given : s->tokens, s->rows);
    float *logprobs = download(s, s->logprob, s->rows);
    bool valid = true;
    for (int slot = 0; slot < requests(s); slot += requests(s) / CHECKED_ROWS + 1) {
        int row = slot * (s->rows / requests(s));
        valid = valid && (scoring || workload_allows(s->playing, row, slot, tokens[row])) &&
                (!has_logprobs(s) || is_raw_logprob(s, row, tokens[row], logprobs[row]));
    }
    free(logprobs);
    free(tokens);
    return valid;
}

bool stage_is_valid(stage *s) {
    int32_t *status = download(s, s->status, (size_t)s->steps * s->rows);
    int32_t *accepted = download(s, s->accepted, (size_t)s->steps * s->rows);
    bool valid = first_step_is_valid(s);
    for (int step = 0; step < s->steps; step++) {
        for (int i = 0; i < requests(s); i++) {
            int at = step * s->rows + i;
            valid = valid && status[at] == 0 &&
                    (!has_planned_drafts(s) || accepted[at] == planned_acceptance(s, step, i));
        }
    }
    free(accepted);
    free(status);
    return valid;
}

double stage_acceptance(stage *s) {
    int32_t *accepted = download(s, s->accepted, s->rows);
    double total = 0;
    for (int i = 0; i < requests(s); i++) {
        total += accepted[i];
    }
    free(accepted);
    return total / (requests(s) * DRAFTS);
}

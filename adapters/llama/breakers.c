/* DRY's breaker strings as token sequences.
 *
 * A breaker can begin anywhere in a token. A token whose text holds all of it is a sequence by
 * itself. A token whose text ends with the start of it is followed by the tokens of the rest. */
#include <stdlib.h>

#include "log.h"
#include "nextok_llama.h"

enum {
    MAX_BREAKER_BYTES = 40, /* llama.cpp ignores the rest of a string */
    MAX_TAIL_TOKENS = 20,   /* and the rest of a sequence */
    /* Tokenizers may widen a byte, as SentencePiece makes three of a space, and add a prefix. */
    MAX_TOKENIZED = 8 * MAX_BREAKER_BYTES,
    END_OF_SEQUENCE = -1
};

typedef struct text {
    const char *bytes;
    size_t length;
} text;

typedef struct buffer {
    void *data;
    size_t size;
} buffer;

typedef struct builder {
    const struct llama_vocab *vocab;
    buffer piece;     /* the text of the token in hand */
    buffer sequences; /* of int32_t */
    size_t length;
    size_t first_of_token; /* where the sequences that begin with the token in hand begin */
} builder;

static bool reserve(buffer *memory, size_t size) {
    if (size > memory->size) {
        void *grown = realloc(memory->data, 2 * size);
        if (!grown) {
            return REFUSE("could not allocate %zu bytes", 2 * size);
        }
        *memory = (buffer){grown, 2 * size};
    }
    return true;
}

static bool read_piece(builder *self, llama_token token, text *piece) {
    for (;;) {
        const int32_t length = llama_detokenize(self->vocab, &token, 1, self->piece.data,
                                                (int32_t)self->piece.size, false, true);
        if (length >= 0) {
            *piece = (text){self->piece.data, (size_t)length};
            return true;
        }
        if (!reserve(&self->piece, self->piece.size + (size_t)-length)) {
            return false;
        }
    }
}

/* `sequence` includes its end. */
static bool add_once(builder *self, const int32_t *sequence, size_t length) {
    const int32_t *listed = self->sequences.data;
    for (size_t at = self->first_of_token; at + length <= self->length; at++) {
        const bool begins = at == 0 || listed[at - 1] == END_OF_SEQUENCE;
        if (begins && memcmp(listed + at, sequence, length * sizeof *sequence) == 0) {
            return true;
        }
    }
    if (!reserve(&self->sequences, (self->length + length) * sizeof *sequence)) {
        return false;
    }
    memcpy((int32_t *)self->sequences.data + self->length, sequence, length * sizeof *sequence);
    self->length += length;
    return true;
}

static bool add_sequence(builder *self, llama_token head, text rest) {
    int32_t sequence[1 + MAX_TOKENIZED] = {head};
    int32_t tail = rest.length == 0 ? 0
                                    : llama_tokenize(self->vocab, rest.bytes, (int32_t)rest.length,
                                                     sequence + 1, MAX_TOKENIZED, false, false);
    if (tail < 0) {
        return REFUSE("the end of a breaker, \"%.*s\", has %d tokens, but may have at most %d",
                      (int)rest.length, rest.bytes, -tail, MAX_TOKENIZED);
    }
    tail = tail < MAX_TAIL_TOKENS ? tail : MAX_TAIL_TOKENS;
    sequence[1 + tail] = END_OF_SEQUENCE;
    return add_once(self, sequence, (size_t)tail + 2);
}

/* A token that holds the whole breaker gets no other sequence for it. */
static bool add_overlaps(builder *self, llama_token token, text piece, text breaker) {
    for (size_t at = 0; at < piece.length; at++) {
        const size_t room = piece.length - at;
        const size_t shared = room < breaker.length ? room : breaker.length;
        if (memcmp(piece.bytes + at, breaker.bytes, shared) != 0) {
            continue;
        }
        if (!add_sequence(self, token, (text){breaker.bytes + shared, breaker.length - shared})) {
            return false;
        }
        if (shared == breaker.length) {
            break;
        }
    }
    return true;
}

static bool add_token(builder *self, llama_token token, const char *const *strings, size_t count) {
    text piece;
    bool ok = read_piece(self, token, &piece);
    self->first_of_token = self->length;
    for (size_t i = 0; ok && i < count; i++) {
        const size_t length = strlen(strings[i]);
        const text breaker = {strings[i], length < MAX_BREAKER_BYTES ? length : MAX_BREAKER_BYTES};
        ok = length == 0 || add_overlaps(self, token, piece, breaker);
    }
    return ok;
}

static bool check_arguments(const struct llama_vocab *vocab, const char *const *strings,
                            size_t count, const size_t *length) {
    if (!vocab || !length) {
        return REFUSE("%s is NULL, but is required", vocab ? "length" : "vocab");
    }
    for (size_t i = 0; i < count; i++) {
        if (!strings || !strings[i]) {
            return REFUSE("strings has no entry %zu, but count is %zu", i, count);
        }
    }
    return true;
}

int32_t *nextok_llama_dry_breakers(const struct llama_vocab *vocab, const char *const *strings,
                                   size_t count, size_t *length) {
    builder self = {.vocab = vocab};
    /* An empty list still has memory, so that only a failure is NULL. */
    bool ok = check_arguments(vocab, strings, count, length) && reserve(&self.piece, 1) &&
              reserve(&self.sequences, sizeof(int32_t));
    for (llama_token token = 0; ok && token < llama_vocab_n_tokens(vocab); token++) {
        ok = add_token(&self, token, strings, count);
    }
    free(self.piece.data);
    if (!ok) {
        free(self.sequences.data);
        return NULL;
    }
    *length = self.length;
    return self.sequences.data;
}

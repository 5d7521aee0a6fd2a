/* Checks an update without any shards. route.c must come to the same verdict. */
#include <stdlib.h>

#include "update/entries.h"
#include "update/format.h"
#include "update/upkeep.h"

/* A pass over an update's chunks, in step with its records. */
typedef struct walk {
    pl_span chunks; /* those still ahead */
    size_t words;   /* of the whole update */
    size_t reached; /* the words of the chunks that have been taken */
    pl_codec codec;
    pl_entries entries; /* of the last chunk taken; `mask` is NULL if packets are not decoded */
    size_t passed;      /* those that lie before the end of an earlier record */
} walk;

typedef struct scratch {
    uint64_t mask[PL_CHUNK_WORDS];
    uint16_t places[PL_CHUNK_ELEMENTS + PL_SLACK];
    float values[PL_CHUNK_ELEMENTS + PL_SLACK];
} scratch;

static bool visit_records(pl_span index, pl_record_visitor visit, void *context, size_t *words,
                          pl_error *error) {
    while (index.size > 0) {
        const char *name;
        pl_block block;
        if (!pl_take_record(&index, &name, &block, error) || !visit(context, name, &block, error) ||
            !pl_count_words(&block, words, error))
            return false;
    }
    return true;
}

/* Takes the next chunk, which starts in the tensor called `name`. */
static bool take_chunk(walk *self, const char *name, pl_error *error) {
    const size_t chunk = self->reached / PL_CHUNK_WORDS;
    const size_t words = PL_MIN(self->words - self->reached, PL_CHUNK_WORDS);
    self->reached += words;
    self->entries.count = self->passed = 0;
    pl_span packet;
    if (!pl_take_packet(&self->chunks, &packet, error))
        return false;
    pl_error fault = {0};
    return !self->entries.mask || packet.size == 0 ||
           pl_read_entries(&self->codec, words, packet, &self->entries, &fault) ||
           pl_blame_chunk(chunk, name, &fault, error);
}

/* Whether a word of the last chunk has an entry after its first `used` elements. Words must rise.
 */
static bool has_entry_past(walk *self, size_t word, size_t used) {
    const pl_entries *entries = &self->entries;
    while (self->passed < entries->count && entries->places[self->passed] < word * PL_WORD + used)
        self->passed++;
    return self->passed < entries->count && entries->places[self->passed] / PL_WORD == word;
}

static bool walk_chunks(walk *self, pl_span index, pl_error *error) {
    for (size_t end = 0; index.size > 0;) {
        const char *name;
        pl_block block;
        if (!pl_take_record(&index, &name, &block, error) || !pl_count_words(&block, &end, error))
            return false;
        while (self->reached < end)
            if (!take_chunk(self, name, error))
                return false;
        const size_t used = pl_block_count(&block) % PL_WORD;
        if (used && has_entry_past(self, (end - 1) % PL_CHUNK_WORDS, used))
            return pl_blame_padding(name, error);
    }
    return pl_check_no_more_chunks(self->chunks, error);
}

bool pl_visit_update(const pl_kernels *kernels, pulse_update update, bool decodes,
                     pl_record_visitor visit, void *context, pl_error *error) {
    pl_update_parts parts;
    if (!pl_open_update(kernels, update, &parts, error))
        return false;
    pl_workspace workspace = {0};
    walk self = {.chunks = parts.chunks, .codec = {kernels, &workspace}};
    uint8_t *expanded = malloc(parts.index_size + 1);
    scratch *memory = decodes ? malloc(sizeof *memory) : NULL;
    if (memory)
        self.entries = (pl_entries){0, memory->mask, memory->places, memory->values};
    const pl_span index = {expanded, parts.index_size};
    bool valid = ((expanded && (memory || !decodes)) || pl_lacks_memory(error)) &&
                 pl_expand_index(&parts, expanded, error) &&
                 visit_records(index, visit, context, &self.words, error) &&
                 walk_chunks(&self, index, error);
    pl_codec_release(&self.codec);
    free(memory);
    free(expanded);
    return valid;
}

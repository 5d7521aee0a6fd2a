/* Implements `pulseloco inspect`, which shows a patch or a chain as a table or as JSON. */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "commands.h"
#include "messages.h"
#include "paths.h"
#include "run_commands.h"
#include "run_reader.h"
#include "sync/notes.h"

/* Bytes that are not UTF-8, which JSON cannot hold, become question marks. */
static json_t *text(const char *bytes) {
    json_t *string = json_string(bytes);
    if (string)
        return string;
    char ascii[1024];
    size_t length = 0;
    for (; bytes[length] && length < sizeof ascii; length++)
        ascii[length] = (char)((unsigned char)bytes[length] < 0x80 ? bytes[length] : '?');
    return json_stringn(ascii, length);
}

static json_t *number(uint64_t value) {
    return value <= INT64_MAX ? json_integer((json_int_t)value) : json_real((double)value);
}

static json_t *digest(uint64_t value) {
    return json_sprintf("%016" PRIx64, value);
}

static double share(uint64_t part, uint64_t whole) {
    return whole ? (double)part / (double)whole : 0;
}

static uint64_t stored_bytes(const pl_part *part) {
    uint64_t bytes = 0;
    for (size_t chunk = 0; chunk < pl_chunk_count(part); chunk++)
        bytes += part->records[chunk].size;
    return bytes;
}

static json_t *describe_tensor(const pl_part *part) {
    json_t *shape = part->ndim < 0 ? json_null() : json_array();
    for (int i = 0; i < part->ndim; i++)
        json_array_append_new(shape, number(part->shape[i]));
    uint64_t changed = pl_changed_elements(part);
    return json_pack("{s:o,s:s,s:o,s:o,s:o,s:f,s:o,s:b}", "name", text(part->name), "dtype",
                     pl_type_name(part), "shape", shape, "elements", number(part->count), "changed",
                     number(changed), "change_rate", share(changed, part->count), "bytes",
                     number(stored_bytes(part)), "added", !part->has_base);
}

static json_t *describe_patch(const pulse_patch *patch) {
    pulse_patch_info info = PULSE_PATCH_INFO_INIT;
    pulse_patch_get_info(patch, &info);
    json_t *tensors = json_array();
    json_t *files = json_array();
    json_t *removed[2] = {json_array(), json_array()};
    for (size_t i = 0; i < patch->tensor_count; i++)
        json_array_append_new(tensors, describe_tensor(patch->tensors[i]));
    for (size_t i = 1; i < patch->result.file_count; i++)
        json_array_append_new(files, text(patch->result.files[i].path));
    for (size_t i = 0; i < patch->removal_count; i++)
        json_array_append_new(removed[patch->removals[i].is_file], text(patch->removals[i].name));
    return json_pack("{s:i,s:b,s:o,s:o,s:o,s:o,s:o,s:o,s:o,s:f,s:o,s:o,s:o,s:o}", "format_version",
                     info.format_version, "anchor", info.is_anchor, "base_step",
                     info.is_anchor ? json_null() : number(info.base_step), "step",
                     number(info.step), "base_digest",
                     info.is_anchor ? json_null() : digest(info.base_digest), "digest",
                     digest(info.digest), "bytes", number(info.bytes), "elements",
                     number(info.elements), "changed", number(info.changed), "change_rate",
                     share(info.changed, info.elements), "tensors", tensors, "files", files,
                     "removed_tensors", removed[0], "removed_files", removed[1]);
}

static void print_patch(const pulse_patch *patch) {
    pulse_patch_info info = PULSE_PATCH_INFO_INIT;
    pulse_patch_get_info(patch, &info);
    if (info.is_anchor)
        printf("an anchor of step %" PRIu64 " (%016" PRIx64 ")\n", info.step, info.digest);
    else
        printf("a patch from step %" PRIu64 " (%016" PRIx64 ") to step %" PRIu64 " (%016" PRIx64
               ")\n",
               info.base_step, info.base_digest, info.step, info.digest);
    printf("%12s%12s%9s%12s  %-8s%s\n", "elements", "changed", "%", "bytes", "dtype", "tensor");
    for (size_t i = 0; i < patch->tensor_count; i++) {
        const pl_part *part = patch->tensors[i];
        uint64_t changed = pl_changed_elements(part);
        printf("%12zu%12" PRIu64 "%9.3f%12" PRIu64 "  %-8s%s", part->count, changed,
               100 * share(changed, part->count), stored_bytes(part), pl_type_name(part),
               part->has_base || info.is_anchor ? "" : "(added) ");
        print_text(part->name);
        putchar('\n');
    }
    printf("%12" PRIu64 "%12" PRIu64 "%9.3f%12" PRIu64 "  in all, or %.3f bytes a changed weight\n",
           info.elements, info.changed, 100 * share(info.changed, info.elements), info.bytes,
           share(info.bytes, info.changed));
    for (size_t i = 0; i < patch->removal_count; i++) {
        printf("removes %s ", patch->removals[i].is_file ? "file" : "tensor");
        print_text(patch->removals[i].name);
        putchar('\n');
    }
}

/* What a step's note says. A step without one keeps the training step of the step before. */
typedef struct progress {
    bool is_noted;
    bool goes_back;
    uint64_t training_step;
    char time[32];
} progress;

static progress progress_at(const pl_chain *chain, uint64_t step, uint64_t earlier) {
    progress now = {.training_step = earlier};
    pl_note note;
    struct tm parts;
    if (pl_read_note(chain, step, &note) && gmtime_r(&(time_t){(time_t)note.time}, &parts)) {
        now = (progress){true, note.training_step < earlier, note.training_step};
        strftime(now.time, sizeof now.time, "%Y-%m-%dT%H:%M:%SZ", &parts);
    }
    return now;
}

/* This spares a bucket a request for each step of a chain that has no notes. */
static bool has_notes(const pl_chain *chain) {
    const pl_extra_file *extras = (const pl_extra_file *)chain->extras.data;
    for (size_t i = 0; i < chain->extras.size / sizeof *extras; i++)
        if (pl_is_note(&extras[i]))
            return true;
    pl_note note;
    return pl_is_unlisted(chain) && pl_read_note(chain, chain->steps->number, &note);
}

static json_t *describe_entry(pl_chain *chain, pl_entry *entry, const progress *made, bool prints) {
    const pl_header *header = pl_entry_header(chain, entry);
    const char *kind = entry->kind == PL_PATCH_FILE ? "patch" : "anchor";
    if (prints && header)
        printf("%12" PRIu64 "  %-8s%14" PRIu64 "  %016" PRIx64, entry->step, kind, header->size,
               header->digest);
    else if (prints)
        printf("%12" PRIu64 "  %-8s%14s", entry->step, kind, "unreadable");
    if (prints && header && made->is_noted)
        printf("%15" PRIu64 "  %s%s", made->training_step, made->time,
               made->goes_back ? "  (goes back)" : "");
    if (prints)
        putchar('\n');
    return json_pack("{s:o,s:s,s:o,s:o,s:o,s:s?}", "step", number(entry->step), "kind", kind,
                     "bytes", header ? number(header->size) : json_null(), "digest",
                     header ? digest(header->digest) : json_null(), "training_step",
                     made->is_noted ? number(made->training_step) : json_null(), "time",
                     made->is_noted ? made->time : NULL);
}

/* False for an entry that is absent, or that was pruned while the chain was being read. */
static bool is_there(pl_chain *chain, pl_entry *entry) {
    return entry->state != PL_ABSENT &&
           (pl_entry_header(chain, entry) || !pl_entry_is_gone(chain, entry));
}

static json_t *inspect_chain(const char *directory, bool prints, pl_error *error) {
    pl_chain chain;
    json_t *entries = NULL;
    bool is_noted = false;
    if (pl_chain_list(&chain, directory, error) && pl_chain_find(&chain, PULSE_ANY_STEP, error)) {
        entries = json_array();
        is_noted = has_notes(&chain);
        if (prints)
            printf("%12s  %-8s%14s  %s\n", "step", "kind", "bytes",
                   is_noted ? "digest            training step  time" : "digest");
    }
    progress made = {0};
    for (size_t i = 0; entries && i < chain.count; i++) {
        pl_chain_step *step = &chain.steps[i];
        if (is_noted)
            made = progress_at(&chain, step->number, made.training_step);
        for (pl_entry *entry = step->entries; entry < step->entries + PL_ENTRY_KINDS; entry++)
            if (is_there(&chain, entry))
                json_array_append_new(entries, describe_entry(&chain, entry, &made, prints));
    }
    pl_had_access(&chain, error);
    pl_chain_free(&chain);
    return json_pack("{s:o}", "entries", entries);
}

static json_t *inspect_patch(const char *path, bool prints, pl_error *error) {
    pulse_patch *patch = pl_patch_open(path, error);
    json_t *report = patch ? describe_patch(patch) : NULL;
    if (patch && prints)
        print_patch(patch);
    pulse_patch_destroy(patch);
    return report;
}

bool run_inspect(pulse_sync *sync, const request *asked, pl_error *error) {
    const char *path = asked->paths[0];
    json_t *report = (is_chain(path) ? inspect_chain : inspect_patch)(path, !asked->json, error);
    bool done = report &&
                (!asked->json || print_json(report, JSON_INDENT(1) | JSON_REAL_PRECISION(6))) &&
                error->status == PULSE_OK;
    json_decref(report);
    if (!done)
        pl_no_memory(error);
    return done || try_as_run(inspect_run, sync, asked, error);
}

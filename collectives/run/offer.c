#include "run/offer.h"

#include <inttypes.h>
#include <stdio.h>

#include "run/document.h"

static const char *const KINDS[PL_OFFER_KINDS] = {"due", "late", "done", "busy", "left", "stuck"};

pl_path pl_site_path(uint64_t tag, uint64_t process, const char *kind) {
    return pl_make_path("sites/%016" PRIx64 "-%" PRIu64 ".%s", tag, process, kind);
}

bool pl_read_site_name(const char *name, uint64_t *tag, uint64_t *process) {
    return sscanf(name, "%16" SCNx64 "-%12" SCNu64, tag, process) == 2 && *process < PL_COUNT_LIMIT;
}

pl_path pl_offers_folder(uint64_t round) {
    return pl_make_path("updates/%010" PRIu64, round);
}

pl_path pl_update_path(const pl_offer *offer) {
    return pl_make_path("%s/%016" PRIx64 "-%" PRIu64 "-%" PRIu64 "-%" PRIu64 "-%s",
                        pl_offers_folder(offer->first.round).text, offer->tag, offer->process,
                        offer->serial, offer->first.basis, KINDS[offer->first.kind]);
}

pl_path pl_offer_path(const pl_offer *offer) {
    pl_offer here = *offer;
    here.first = offer->place;
    pl_path path = pl_update_path(&here);
    if (strcmp(path.text, pl_update_path(offer).text) == 0)
        return path;
    return pl_make_path("%s.%" PRIu64 "-%" PRIu64 "-%s", path.text, offer->first.round,
                        offer->first.basis, KINDS[offer->first.kind]);
}

static bool read_place(const char *kind, pl_offer_place *place) {
    for (place->kind = 0; place->kind < PL_OFFER_KINDS; place->kind++)
        if (strcmp(kind, KINDS[place->kind]) == 0)
            return place->round < PL_COUNT_LIMIT && place->basis < PL_COUNT_LIMIT;
    return false;
}

bool pl_read_offer_path(const char *path, pl_offer *offer) {
    char kind[8];
    char first_kind[8];
    int fields =
        sscanf(path,
               "updates/%16" SCNu64 "/%16" SCNx64 "-%15" SCNu64 "-%15" SCNu64 "-%16" SCNu64
               "-%7[a-z].%16" SCNu64 "-%16" SCNu64 "-%7[a-z]",
               &offer->place.round, &offer->tag, &offer->process, &offer->serial,
               &offer->place.basis, kind, &offer->first.round, &offer->first.basis, first_kind);
    if ((fields != 6 && fields != 9) || !read_place(kind, &offer->place))
        return false;
    if (fields == 6)
        offer->first = offer->place;
    else if (!read_place(first_kind, &offer->first) || offer->first.kind > PL_LATE)
        return false;
    return strcmp(path, pl_offer_path(offer).text) == 0;
}

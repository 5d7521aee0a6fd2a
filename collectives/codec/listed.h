/* Modelled packets, where theta lies on a device. The device does all that touches every element,
 * and gives or takes lists with an item for each entry. */
#ifndef PL_LISTED_H
#define PL_LISTED_H

#include "codec/modelled.h"

enum {
    PL_SUBSETS = 1 + PL_CLASSES /* the entries in no class, and then each class's */
};

typedef struct pl_listing {
    size_t words;
    size_t count;
    pl_classes classes;
    size_t members[PL_CLASSES]; /* elements in each class */
    float *values;              /* both followed by PL_SLACK floats */
    float *weights;
    /* How many members of its class come before an entry, or how many elements if it has none. */
    uint16_t *ordinals;
} pl_listing;

/* The ordinals are in the order of the entries. Gives the packet in the codec's own scratch. Fails
 * only for lack of memory. */
bool pl_encode_listed(pl_codec *codec, const pl_listing *listing, float gate_scale, pl_span *packet,
                      pl_error *error);

/* Consumes the subsets that follow a packet's classes. Gives the ordinals of one subset after
 * another, and where each subset ends. The values follow, for pl_read_values. */
bool pl_read_ordinals(pl_codec *codec, pl_span *packet, const pl_listing *listing,
                      uint32_t ends[PL_SUBSETS], pl_error *error);

#endif

/* The first message of every collective call: what all ranks must agree on. */
#ifndef PL_CALL_HEADER_H
#define PL_CALL_HEADER_H

#include <stdint.h>

typedef enum pl_device_use {
    PL_ON_DEVICE = 1,
    PL_ON_DEVICE_WITH_LIMIT /* the rank has a workspace_limit */
} pl_device_use;

typedef enum pl_collective {
    PL_ALLREDUCE,
    PL_BROADCAST,
    PL_ALLGATHER
} pl_collective;

/* The struct's memory layout is its wire format. An all-gather sets only `collective` and `size`. A
 * broadcast sets only `collective` and `root`, and its root also patch_size and `digest`. */
typedef struct pl_call_header {
    uint64_t round; /* rounds committed so far */
    union {
        uint64_t elements;
        uint64_t patch_size; /* 0 if the root has no patch to send */
        uint64_t size;       /* of this rank's bytes */
    };
    uint64_t tensors;
    uint64_t boundaries; /* a hash of the tensors' counts and names */
    union {
        uint64_t momentum; /* the momentum's fingerprint, or 0 if mu is 0 */
        uint64_t digest;   /* of the root's weights */
    };
    float gate_scale;
    float lr;
    float mu;
    uint8_t form;
    uint8_t op;
    uint8_t mantissa_bits;
    uint8_t codec;
    uint8_t algorithm;
    uint8_t on_device;  /* 0 on the host, or else a pl_device_use; ranks may differ */
    uint8_t collective; /* a pl_collective */
    uint8_t dither;     /* a pl_dither_code */
    uint32_t root;
} pl_call_header;

#endif

/* Marks a function that both the host and a GPU compile. */
#ifndef PL_ANYWHERE_H
#define PL_ANYWHERE_H

#ifdef __CUDACC__
#define PL_ANYWHERE static inline __host__ __device__
#else
#define PL_ANYWHERE static inline
#endif

#endif

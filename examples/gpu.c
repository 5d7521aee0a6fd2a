/* DiLoCo on GPUs, over NCCL, with a rank for each GPU: mpirun -n 4 gpu */
#include <math.h>
#include <mpi.h>
#include <pulseloco_cuda.h>
#include <stdio.h>

#define N 100000
static float weights[N];

static void require(int worked, const char *reason) {
    if (!worked) {
        fprintf(stderr, "%s\n", reason);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void check(pulse_status status) {
    require(status == PULSE_OK, pulse_last_error());
}

static void check_cuda(cudaError_t code) {
    require(code == cudaSuccess, cudaGetErrorString(code));
}

static void check_nccl(ncclResult_t code) {
    require(code == ncclSuccess, ncclGetErrorString(code));
}

/* MPI only starts the job: it picks each rank's GPU, and hands NCCL's id around. */
static ncclComm_t start_nccl(int rank, int ranks) {
    MPI_Comm host;
    int rank_on_host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank_on_host);
    MPI_Comm_free(&host);
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0)
        check_cuda(cudaSetDevice(rank_on_host % gpus));
    check(pulse_cuda_check());

    ncclUniqueId id;
    ncclComm_t nccl;
    if (rank == 0)
        check_nccl(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    check_nccl(ncclCommInitRank(&nccl, ranks, id, rank));
    return nccl;
}

/* Your kernels go here. This stands in for them, so that the example is plain C. */
static void train(float *local, int rank, cudaStream_t stream) {
    check_cuda(cudaMemcpyAsync(weights, local, sizeof weights, cudaMemcpyDefault, stream));
    check_cuda(cudaStreamSynchronize(stream));
    for (int step = 0; step < 8; step++)
        for (int i = 0; i < N; i++)
            weights[i] -= 5e-7F * (cosf((float)(i * (rank + 1))) + weights[i]);
    check_cuda(cudaMemcpyAsync(local, weights, sizeof weights, cudaMemcpyDefault, stream));
}

int main(int argc, char **argv) {
    int rank;
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    ncclComm_t nccl = start_nccl(rank, ranks);
    pulse_comm *comm;
    check(pulse_comm_from_nccl(nccl, NULL, &comm));

    cudaStream_t stream;
    float *theta;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check_cuda(cudaMalloc((void **)&theta, 4 * sizeof weights));
    float *local = theta + N;
    float *momentum = local + N;
    float *residual = momentum + N;
    for (int i = 0; i < N; i++) /* the same start on every rank */
        weights[i] = 0.04F * sinf((float)i);
    check_cuda(cudaMemcpyAsync(theta, weights, sizeof weights, cudaMemcpyDefault, stream));
    check_cuda(cudaMemcpyAsync(local, weights, sizeof weights, cudaMemcpyDefault, stream));
    check_cuda(cudaMemsetAsync(momentum, 0, sizeof weights, stream));
    check_cuda(cudaMemsetAsync(residual, 0, sizeof weights, stream));

    for (int round = 1; round <= 5; round++) {
        train(local, rank, stream);
        check(pulse_cuda_outer_step(theta, local, momentum, residual, N, 0.7F, 0.9F, comm, stream));

        pulse_stats stats = PULSE_STATS_INIT;
        check(pulse_comm_get_stats(comm, &stats));
        if (rank == 0)
            printf("round %d: %llu entries sent, of %d\n", round,
                   (unsigned long long)stats.entries_sent, N);
    }
    pulse_comm_destroy(comm);
    check_cuda(cudaFree(theta));
    check_cuda(cudaStreamDestroy(stream));
    check_nccl(ncclCommDestroy(nccl));
    return MPI_Finalize();
}

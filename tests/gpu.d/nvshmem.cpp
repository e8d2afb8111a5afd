// Times NVSHMEM's put and get between two processes, as `allfold bench -n CALLS -w WARMUP` does.
//
//   mpirun -np 2 nvshmem CALLS WARMUP

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <cuda_runtime.h>
#include <mpi.h>
#include <nvshmem_host.h>

constexpr size_t LARGEST = 256 << 20;
constexpr int TARGET = 1;

static void require(bool is_ok, const char *action) {
    if (!is_ok) {
        fprintf(stderr, "cannot %s\n", action);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

struct Link {
    void *local, *remote;
    cudaStream_t stream;

    // Returns once all the calls have taken effect.
    void repeat(bool is_put, bool on_stream, size_t bytes, int calls) const {
        for (int call = 0; call < calls; call++) {
            if (on_stream && is_put) {
                nvshmemx_putmem_on_stream(remote, local, bytes, TARGET, stream);
            } else if (on_stream) {
                nvshmemx_getmem_on_stream(local, remote, bytes, TARGET, stream);
            } else if (is_put) {
                nvshmem_putmem(remote, local, bytes, TARGET);
                nvshmem_quiet();
            } else {
                nvshmem_getmem(local, remote, bytes, TARGET);
            }
        }
        if (on_stream) require(cudaStreamSynchronize(stream) == cudaSuccess, "wait for the stream");
    }

    // Puts a new value, and counts the bytes that do not come back.
    size_t count_wrong(bool on_stream, size_t bytes, char value) const {
        for (bool is_put : {true, false}) {
            require(cudaMemset(local, is_put ? value : 0, bytes) == cudaSuccess, "fill memory");
            require(cudaDeviceSynchronize() == cudaSuccess, "wait for the GPU");
            repeat(is_put, on_stream, bytes, 1);
        }
        std::vector<char> got(bytes);
        require(cudaMemcpy(got.data(), local, bytes, cudaMemcpyDefault) == cudaSuccess, "read back");
        return bytes - std::count(got.begin(), got.end(), value);
    }
};

static void sweep(const Link &link, int calls, int warmup) {
    char value = 0;
    for (bool on_stream : {true, false}) {
        for (size_t bytes = 8; bytes <= LARGEST; bytes *= 2) {
            size_t wrong = link.count_wrong(on_stream, bytes, ++value);
            for (bool is_put : {true, false}) {
                link.repeat(is_put, on_stream, bytes, warmup);
                double start = MPI_Wtime();
                link.repeat(is_put, on_stream, bytes, calls);
                double time_us = (MPI_Wtime() - start) * 1e6 / calls;
                printf("{\"label\":\"NVSHMEM %s --issue %s\",", is_put ? "put" : "get",
                       on_stream ? "stream" : "host");
                printf("\"bytes\":%zu,\"time_us\":%.3f,\"wrong\":%zu}\n", bytes, time_us, wrong);
            }
        }
    }
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    require(count == 3, "run without the numbers of timed and untimed calls");
    int rank, devices;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Comm_rank(world, &rank);
    require(cudaGetDeviceCount(&devices) == cudaSuccess, "count the GPUs");
    require(cudaSetDevice(rank % devices) == cudaSuccess, "open the GPU");

    nvshmemx_init_attr_t start = NVSHMEMX_INIT_ATTR_INITIALIZER;
    nvshmemx_set_attr_mpi_comm_args(&world, &start);
    require(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &start) == 0, "start NVSHMEM");
    Link link{nvshmem_malloc(LARGEST), nvshmem_malloc(LARGEST), nullptr};
    require(link.local && link.remote, "allocate symmetric memory");
    require(cudaStreamCreateWithFlags(&link.stream, cudaStreamNonBlocking) == cudaSuccess,
            "create a stream");

    // The target waits on the host. In NVSHMEM's own barrier it would take turns on the GPU.
    MPI_Barrier(world);
    if (rank == 0) sweep(link, atoi(arguments[1]), atoi(arguments[2]));
    MPI_Barrier(world);

    nvshmem_free(link.remote);
    nvshmem_free(link.local);
    nvshmemx_hostlib_finalize();
    MPI_Finalize();
}

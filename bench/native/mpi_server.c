// Runs MPI collectives on f32 when told to, and sleeps on a pipe in between. That lets one
// benchmark interleave several MPI libraries with JAX. bench/mpi.py is the other end.
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kAllGather, kPsumScatter, kPsum, kAllToAll, kPpermute };

// With `times` -1, the input follows, and the reply is the output. Otherwise the reply is a byte.
typedef struct {
  int32_t op, inputs, outputs, times;
} Command;

static void collective(int op, float* x, float* y, int count, int rank, int ranks) {
  MPI_Comm world = MPI_COMM_WORLD;
  if (op == kAllGather) MPI_Allgather(x, count, MPI_FLOAT, y, count, MPI_FLOAT, world);
  if (op == kPsumScatter) MPI_Reduce_scatter_block(x, y, count / ranks, MPI_FLOAT, MPI_SUM, world);
  if (op == kPsum) MPI_Allreduce(x, y, count, MPI_FLOAT, MPI_SUM, world);
  if (op == kAllToAll) {
    MPI_Alltoall(x, count / ranks, MPI_FLOAT, y, count / ranks, MPI_FLOAT, world);
  }
  if (op == kPpermute) {
    MPI_Sendrecv(x, count, MPI_FLOAT, (rank + 1) % ranks, 0, y, count, MPI_FLOAT,
                 (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
  }
}

static void bind_to_core(int index) {
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  index %= CPU_COUNT(&cpus);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && index-- != 0) CPU_CLR(cpu, &cpus);
  }
  sched_setaffinity(0, sizeof cpus, &cpus);
}

static FILE* open_pipe(const char* folder, const char* name, int rank, const char* mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s%d", folder, name, rank);
  FILE* pipe = fopen(path, mode);
  if (pipe == NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  return pipe;
}

static float* renew(float* old, int count) {
  free(old);
  const size_t bytes = (count * sizeof(float) + 4095) / 4096 * 4096;
  return memset(aligned_alloc(4096, bytes), 0, bytes);
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  bind_to_core(rank);
  FILE* commands = open_pipe(argv[1], "commands", rank, "r");
  FILE* replies = open_pipe(argv[1], "replies", rank, "w");
  float* x = NULL;
  float* y = NULL;
  for (Command c; fread(&c, sizeof c, 1, commands) == 1; fflush(replies)) {
    if (c.times < 0) {
      x = renew(x, c.inputs);
      y = renew(y, c.outputs);
      if (fread(x, sizeof(float), c.inputs, commands) != (size_t)c.inputs) break;
      collective(c.op, x, y, c.inputs, rank, ranks);
      fwrite(y, sizeof(float), c.outputs, replies);
    } else {
      for (int i = 0; i < c.times; ++i) collective(c.op, x, y, c.inputs, rank, ranks);
      fputc(0, replies);
    }
  }
  return MPI_Finalize();
}

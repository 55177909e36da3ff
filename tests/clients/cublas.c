/* A stand-in for libcublas and libcurand. Each call launches one kernel on its handle's stream, and computes nothing. */
#include <stdint.h>
#include <stdlib.h>

int cuModuleLoadData(void **module, const char *image);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void *stream, void **arguments, void **extra);

enum { SUCCESS = 0, EXECUTION_FAILED = 13 };

typedef struct {
  void *stream, *module;
} Handle;

static int create(Handle **handle) {
  *handle = calloc(1, sizeof **handle);
  return cuModuleLoadData(&(*handle)->module, "// no code");
}

static int launch(Handle *handle, const char *name, unsigned x, unsigned y, unsigned z) {
  void *function;
  if (cuModuleGetFunction(&function, handle->module, name)) return EXECUTION_FAILED;
  return cuLaunchKernel(function, x, y, z, 128, 1, 1, 0, handle->stream, 0, 0) ? EXECUTION_FAILED : SUCCESS;
}

static unsigned tiles(int length, int tile) { return (length + tile - 1) / tile; }

int cublasCreate_v2(Handle **handle) { return create(handle); }
int cublasDestroy_v2(Handle *handle) { free(handle); return SUCCESS; }
int cublasSetStream_v2(Handle *handle, void *stream) { handle->stream = stream; return SUCCESS; }

/* The grid grows with all three sizes, so that a larger product takes longer on the simulated driver. */
int cublasGemmStridedBatchedEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha,
                               void *a, int a_type, int lda, int64_t a_stride, void *b, int b_type, int ldb,
                               int64_t b_stride, void *beta, void *c, int c_type, int ldc, int64_t c_stride, int batch) {
  return launch(handle, "standin_gemm", tiles(m, 16), tiles(n, 32), tiles(k, 32) * batch);
}

int curandCreateGenerator(Handle **handle) { return create(handle); }
int curandDestroyGenerator(Handle *handle) { free(handle); return SUCCESS; }
int curandSetStream(Handle *handle, void *stream) { handle->stream = stream; return SUCCESS; }
int curandSetPseudoRandomGeneratorSeed(Handle *handle) { return SUCCESS; }
int curandSetGeneratorOffset(Handle *handle) { return SUCCESS; }
int curandGenerateUniform(Handle *handle) { return launch(handle, "standin_random", 64, 1, 1); }
int curandGenerateNormal(Handle *handle) { return launch(handle, "standin_random", 64, 1, 1); }

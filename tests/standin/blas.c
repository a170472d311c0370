// The stand-in as cuBLAS and rocBLAS: one product of matrices, which is queued like a kernel.
#include <stdint.h>
#include <stdlib.h>

#include "standin.h"

typedef struct {
  int m, n, k, lda, ldb, ldc;
  float alpha;
  const float *a, *b;
  float* c;
} Product;

// The matrices are by columns. STANDIN_WRONG_PRODUCT plants a fault.
static void multiply(const void* argument) {
  const Product* p = argument;
  const float start = getenv("STANDIN_WRONG_PRODUCT") ? 1 : 0;
  for (int column = 0; column < p->n; ++column) {
    for (int row = 0; row < p->m; ++row) {
      float sum = start;
      for (int at = 0; at < p->k; ++at) sum += p->a[at * p->lda + row] * p->b[column * p->ldb + at];
      p->c[column * p->ldc + row] = p->alpha * sum;
    }
  }
}

// A handle is its GPU's number plus one, and works only while that GPU is current.
static int current(void) { return *standin_current() < 0 ? 0 : *standin_current(); }
static int create(intptr_t* handle) { return *handle = current() + 1, SUCCESS; }
static int check(intptr_t handle) { return handle == current() + 1 ? SUCCESS : FAILED; }

static int queue(intptr_t handle, Product product) {
  static const Kernel kernel = {"sgemm", sizeof(Product), multiply, 1};
  if (check(handle) || standin_locate(product.c, &(void*){0}, &(size_t){0}) != handle - 1) return FAILED;
  return standin_launch(&kernel, 1, 1, 1, &product, NULL);
}

#define SGEMM(name, plain)                                                                               \
  int name(intptr_t handle, int op_a, int op_b, int m, int n, int k, const float* alpha, const float* a, \
           int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {                     \
    if (op_a != plain || op_b != plain || *beta != 0) return INVALID_VALUE;                              \
    return queue(handle, (Product){m, n, k, lda, ldb, ldc, *alpha, a, b, c});                            \
  }

int cublasCreate_v2(intptr_t* handle) { return create(handle); }
int cublasDestroy_v2(intptr_t handle) { return check(handle); }
SGEMM(cublasSgemm_v2, 0)

int rocblas_create_handle(intptr_t* handle) { return create(handle); }
int rocblas_destroy_handle(intptr_t handle) { return check(handle); }
SGEMM(rocblas_sgemm, 111)

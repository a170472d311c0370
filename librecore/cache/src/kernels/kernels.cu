// The cache's kernels. After a change, `make kernels` compiles kernels.ptx again.
// clang-format off
#include "cells.cu"
#include "transfer.cu"
#include "parts.cu"
#include "sort.cu"
#include "rules.cu"
#include "merge.cu"
#include "update.cu"

// The most that memory allows a read: row numbers in place of keys, huge pages, prefetching, no checks.
// Compiled for one WIDTH, a multiple of 4, and for this processor.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { LOOKAHEAD = 16, LINE_FLOATS = 16, STEP = WIDTH % 8 ? 4 : 8 };

typedef struct {
  float values[WIDTH];
} Row;

void gather(const Row* restrict table, const int64_t* restrict rows, size_t count, Row* restrict out) {
  for (size_t at = 0; at < count; at++) {
    const Row* coming = &table[rows[at + LOOKAHEAD < count ? at + LOOKAHEAD : at]];
    for (size_t column = 0; column < WIDTH; column += LINE_FLOATS)
      __builtin_prefetch(&coming->values[column]);
    if (WIDTH % LINE_FLOATS) __builtin_prefetch(&coming->values[WIDTH - 1]);
    for (size_t column = 0; column < WIDTH; column += STEP) {
      memcpy(&out[at].values[column], &table[rows[at]].values[column], STEP * sizeof(float));
    }
  }
}

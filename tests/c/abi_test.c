// The C ABI as a C program sees it, under AddressSanitizer: results, bad arguments, handles and threads.
// Buffers are on the heap at their exact size, so that the sanitizer sees the library overrun one in memcpy.
#define _XOPEN_SOURCE 700
#include <ftw.h>
#include <math.h>
#include <pthread.h>
#include <recore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int checks;

static void require(bool holds, int line, const char* what) {
  __atomic_fetch_add(&checks, 1, __ATOMIC_RELAXED);
  if (holds) return;
  fprintf(stderr, "abi_test.c:%d: %s\n  last error: %s\n", line, what, recore_last_error());
  exit(1);
}

#define CHECK(condition) require(condition, __LINE__, #condition)
#define OK(call) CHECK((call) == RECORE_OK)
#define FAILS(status, words, call) CHECK((call) == (status) && strstr(recore_last_error(), words))
#define INVALID(words, call) FAILS(RECORE_INVALID_ARGUMENT, words, call)

static const char* const SGD = "{\"optimizer\": {\"kind\": \"sgd\", \"lr\": 1}}";
static const char* const ADAGRAD = "{\"optimizer\": {\"kind\": \"adagrad\", \"lr\": 1}}";

static recore_store* new_store(void) {
  recore_store* store;
  OK(recore_store_open("{}", &store));
  return store;
}

static recore_table* new_table(recore_store* store, const char* name, size_t width, const char* settings) {
  recore_table* table;
  OK(recore_store_create_table(store, name, width, settings, false, &table));
  return table;
}

static recore_call* new_call(void) {
  recore_call* call;
  OK(recore_call_new(&call));
  return call;
}

static uint64_t len(const recore_table* table) {
  uint64_t rows;
  OK(recore_table_len(table, &rows));
  return rows;
}

static float first_value(const recore_table* table, uint64_t key) {
  size_t width;
  OK(recore_table_width(table, &width));
  float* row = malloc(width * sizeof(float));
  OK(recore_table_read(table, &key, 1, row, width));
  const float value = row[0];
  free(row);
  return value;
}

static int exit_status_of(void (*body)(void*), void* argument) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    body(argument);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  return status;
}

static void lie_about_a_length(void* unused) {
  (void)unused;
  close(STDERR_FILENO);
  const uint64_t key = 1;
  recore_table* table = new_table(new_store(), "t", 100, "{}");
  // The sanitizer sees the library's calls of memcpy, and this one copies the gradients.
  recore_call* call;
  OK(recore_call_new(&call));
  OK(recore_call_add_accumulate(call, table, &key, 1, calloc(99, sizeof(float)), 100));
  recore_call_run(call);
}

static void test_the_sanitizer_watches_the_library(void) {
  CHECK(exit_status_of(lie_about_a_length, NULL) != 0);
}

static void test_rows(recore_store* store) {
  recore_table* table = new_table(store, "rows", 2, ADAGRAD);
  const uint64_t keys[] = {0, UINT64_MAX, 7};
  const float rows[] = {1, 2, 3, 4}, ones[] = {1, 1, 1, 1};
  float out[6];
  OK(recore_table_write(table, keys, 2, rows, 4));
  OK(recore_table_prefetch(table, keys, 3));
  OK(recore_table_read(table, keys, 3, out, 6));
  CHECK(!memcmp(out, (float[]){1, 2, 3, 4, 0, 0}, sizeof out));
  OK(recore_table_pool(table, keys, 2, (int64_t[]){0, 0, 2, 2}, 4, RECORE_POOL_MEAN, out, 6));
  CHECK(!memcmp(out, (float[]){0, 0, 2, 3, 0, 0}, sizeof out));
  OK(recore_table_update(table, (uint64_t[]){7, 7}, 2, ones, 4));
  CHECK(first_value(table, 7) == -1);

  recore_scan* scan;
  uint64_t key, deleted;
  size_t count, total = 0;
  float state[2];
  OK(recore_scan_new(table, &scan));
  INVALID("rows has 3 values", recore_scan_next(scan, &key, 1, out, 3, NULL, 0, &count));
  INVALID("state has 1 values", recore_scan_next(scan, &key, 1, out, 2, state, 1, &count));
  INVALID("at least one key", recore_scan_next(scan, NULL, 0, NULL, 0, NULL, 0, &count));
  do {
    OK(recore_scan_next(scan, &key, 1, out, 2, state, 2, &count));
    CHECK(!count || (out[0] == first_value(table, key) && state[0] == (key == 7 ? 4 : 0)));
    total += count;
  } while (count);
  CHECK(total == 3);
  recore_scan_free(scan);

  uint8_t found[3];
  OK(recore_table_delete(table, keys, 1, &deleted));
  OK(recore_table_contains(table, keys, 3, found, 3));
  CHECK(deleted == 1 && !found[0] && found[1] && found[2]);
  char* json;
  OK(recore_table_stats(table, &json));
  CHECK(strstr(json, "\"rows\":2") && strstr(json, "\"steps\":1"));
  recore_text_free(json);
  OK(recore_table_clear(table));
  CHECK(len(table) == 0);
  recore_table_free(table);
}

static void test_one_call_for_two_tables(recore_store* store) {
  recore_table *narrow = new_table(store, "narrow", 1, SGD), *wide = new_table(store, "wide", 2, SGD);
  const recore_table* both[] = {narrow, wide};
  const uint64_t keys[] = {5, 6};
  const float grads[] = {1, 2, 2, 0, 0, 4};
  recore_call* call = new_call();
  OK(recore_call_add_accumulate(call, narrow, keys, 2, grads, 4));
  OK(recore_call_set_stride(call, 3));
  OK(recore_call_add_accumulate(call, wide, keys, 2, grads + 1, 5));
  OK(recore_call_set_stride(call, 3));
  OK(recore_call_run(call));
  recore_call_free(call);
  double norm;
  OK(recore_gradient_norm(both, 2, 2, &norm));
  CHECK(norm == 5 && len(wide) == 0);
  OK(recore_scale_gradients(both, 2, -1));
  OK(recore_step(both, 2));

  float* out = malloc(sizeof grads);
  recore_future* future;
  call = new_call();
  OK(recore_call_add_read(call, narrow, keys, 2, out, 4));
  OK(recore_call_set_stride(call, 3));
  OK(recore_call_add_read(call, wide, keys, 2, out + 1, 5));
  OK(recore_call_set_stride(call, 3));
  INVALID("one kind", recore_call_add_write(call, narrow, keys, 2, grads, 2));
  OK(recore_call_start(call, &future));
  recore_call_free(call);
  INVALID("negative", recore_future_wait(future, -1));
  OK(recore_future_wait(future, INFINITY));
  CHECK(!memcmp(out, grads, sizeof grads));
  recore_future_free(future);
  free(out);

  call = new_call();
  OK(recore_call_add_update(call, narrow, keys, 1, grads, 1));
  OK(recore_call_add_update(call, wide, keys, 1, (float[]){0, NAN}, 2));
  FAILS(RECORE_NON_FINITE, "\"wide\"", recore_call_run(call));
  OK(recore_call_start(call, &future));
  recore_future_free(future);
  FAILS(RECORE_NON_FINITE, "\"wide\"", recore_store_flush(store));
  CHECK(first_value(narrow, 5) == 1);
  recore_call_free(call);
  recore_table_free(narrow);
  recore_table_free(wide);
}

static void test_bad_offsets(const recore_table* table, size_t key_count, const int64_t* offsets,
                             size_t count) {
  const uint64_t keys[5] = {1, 2, 3, 4, 5};
  float rows[6] = {1, 1, 1, 1, 1, 1};
  const size_t rows_len = count ? 2 * (count - 1) : 0;
  INVALID("offsets",
          recore_table_pool(table, keys, key_count, offsets, count, RECORE_POOL_SUM, rows, rows_len));
  recore_call* call = new_call();
  OK(recore_call_add_update(call, table, keys, key_count, rows, rows_len));
  OK(recore_call_set_bags(call, offsets, count, RECORE_POOL_SUM));
  INVALID("offsets", recore_call_run(call));
  recore_call_free(call);
}

static void test_wrong_lengths(recore_store* store) {
  recore_table* table = new_table(store, "lengths", 2, ADAGRAD);
  const uint64_t keys[2] = {1, 2};
  float floats[8] = {0};
  uint8_t found[3];
  for (size_t wrong = 3; wrong <= 5; wrong += 2) {
    INVALID("out has", recore_table_read(table, keys, 2, floats, wrong));
    INVALID("rows has", recore_table_write(table, keys, 2, floats, wrong));
    INVALID("grads has", recore_table_update(table, keys, 2, floats, wrong));
    INVALID("found has", recore_table_contains(table, keys, 2, found, wrong - 2));
  }
  INVALID("impossible length", recore_table_read(table, keys, SIZE_MAX, floats, 4));
  INVALID("at most", recore_table_read(table, keys, (size_t)1 << 40, floats, 4));
  INVALID("not aligned", recore_table_read(table, (const void*)((const char*)keys + 1), 1, floats, 2));
  INVALID("mode is 2", recore_table_pool(table, keys, 2, (int64_t[]){0, 2}, 2, 2, floats, 2));
  test_bad_offsets(table, 0, (int64_t[]){0, 2, 0}, 3);
  test_bad_offsets(table, 5, (int64_t[]){0, 3, 2, 5}, 4);
  test_bad_offsets(table, 5, (int64_t[]){0, -1, 5}, 3);
  test_bad_offsets(table, 5, (int64_t[]){0, 4}, 2);
  test_bad_offsets(table, 0, NULL, 0);

  recore_call* call = new_call();
  OK(recore_call_run(call));
  INVALID("no parts", recore_call_set_padding(call, 0));
  OK(recore_call_add_read(call, table, keys, 2, floats, 4));
  INVALID("only for writes", recore_call_set_state_in(call, floats, 4));
  OK(recore_call_set_stride(call, 1));
  INVALID("stride", recore_call_run(call));
  OK(recore_call_set_stride(call, SIZE_MAX));
  INVALID("out has", recore_call_run(call));
  OK(recore_call_set_stride(call, 2));
  OK(recore_call_set_found(call, found, 3));
  INVALID("found has", recore_call_run(call));
  OK(recore_call_set_state_out(call, floats + 4, 3));
  INVALID("state has", recore_call_run(call));
  OK(recore_call_set_bags(call, (int64_t[]){0, 1, 2}, 3, RECORE_POOL_SUM));
  OK(recore_call_set_weights(call, floats + 4, 1));
  INVALID("1 weights for 2 keys", recore_call_run(call));
  recore_call_free(call);

  OK(recore_table_write(table, NULL, 0, NULL, 0));
  OK(recore_table_pool(table, NULL, 0, (int64_t[]){0}, 1, RECORE_POOL_SUM, NULL, 0));
  CHECK(len(table) == 0);
  recore_table_free(table);
}

#define NULLED(call) INVALID("is null", call)

static void test_nulls(recore_store* store) {
  recore_table *table = new_table(store, "nulls", 1, "{}"), *no_table;
  recore_call* call = new_call();
  recore_store* no_store;
  recore_scan* scan;
  recore_future* future;
  recore_server *server, *no_server;
  uint64_t key = 1;
  const int64_t offsets[] = {0, 1};
  float row = 0;
  uint8_t found;
  size_t size;
  double number;
  char* text;
  OK(recore_scan_new(table, &scan));
  OK(recore_call_add_read(call, table, &key, 1, &row, 1));
  OK(recore_server_start("{}", &server));

// Each pointer in turn is null: P(n, p) is null on turn n.
#define P(n, pointer) (turn == n ? NULL : pointer)
#define EACH(pointers, call) \
  for (int turn = 0; turn < pointers; turn++) NULLED(call)
  EACH(2, recore_store_open(P(0, "{}"), P(1, &no_store)));
  EACH(2, recore_store_find(P(0, "x"), P(1, &no_store)));
  EACH(2, recore_store_stats(P(0, store), P(1, &text)));
  EACH(4, recore_store_create_table(P(0, store), P(1, "x"), 1, P(2, "{}"), false, P(3, &no_table)));
  EACH(3, recore_store_table(P(0, store), P(1, "x"), P(2, &no_table)));
  EACH(2, recore_store_drop_table(P(0, store), P(1, "x")));
  EACH(2, recore_table_width(P(0, table), P(1, &size)));
  EACH(2, recore_table_state_width(P(0, table), P(1, &size)));
  EACH(2, recore_table_settings(P(0, table), P(1, &text)));
  EACH(2, recore_table_stats(P(0, table), P(1, &text)));
  EACH(2, recore_table_len(P(0, table), P(1, &key)));
  EACH(2, recore_table_steps(P(0, table), P(1, &key)));
  EACH(2, recore_table_lr(P(0, table), P(1, &number)));
  EACH(3, recore_table_read(P(0, table), P(1, &key), 1, P(2, &row), 1));
  EACH(4, recore_table_pool(P(0, table), P(1, &key), 1, P(2, offsets), 2, 0, P(3, &row), 1));
  EACH(3, recore_table_write(P(0, table), P(1, &key), 1, P(2, &row), 1));
  EACH(3, recore_table_update(P(0, table), P(1, &key), 1, P(2, &row), 1));
  EACH(3, recore_table_contains(P(0, table), P(1, &key), 1, P(2, &found), 1));
  EACH(3, recore_table_delete(P(0, table), P(1, &key), 1, P(2, &key)));
  EACH(2, recore_table_prefetch(P(0, table), P(1, &key), 1));
  EACH(2, recore_scan_new(P(0, table), P(1, &scan)));
  EACH(5, recore_scan_next(P(0, scan), P(1, &key), 1, P(2, &row), 1, P(3, &row), 1, P(4, &size)));
  EACH(4, recore_call_add_read(P(0, call), P(1, table), P(2, &key), 1, P(3, &row), 1));
  EACH(4, recore_call_add_write(P(0, call), P(1, table), P(2, &key), 1, P(3, &row), 1));
  EACH(4, recore_call_add_update(P(0, call), P(1, table), P(2, &key), 1, P(3, &row), 1));
  EACH(4, recore_call_add_accumulate(P(0, call), P(1, table), P(2, &key), 1, P(3, &row), 1));
  EACH(2, recore_call_set_bags(P(0, call), P(1, offsets), 2, 0));
  EACH(2, recore_call_set_weights(P(0, call), P(1, &row), 1));
  EACH(2, recore_call_set_found(P(0, call), P(1, &found), 1));
  EACH(2, recore_call_set_state_out(P(0, call), P(1, &row), 1));
  EACH(2, recore_call_start(P(0, call), P(1, &future)));
  EACH(2, recore_step(P(0, (const recore_table*[]){P(1, table)}), 1));
  EACH(2, recore_discard(P(0, (const recore_table*[]){P(1, table)}), 1));
  EACH(2, recore_scale_gradients(P(0, (const recore_table*[]){P(1, table)}), 1, 1));
  EACH(3, recore_gradient_norm(P(0, (const recore_table*[]){P(1, table)}), 1, 2, P(2, &number)));
  EACH(2, recore_store_connect(P(0, "{}"), P(1, &no_store)));
  EACH(2, recore_store_follow(P(0, "{}"), P(1, &no_store)));
  EACH(2, recore_server_start(P(0, "{}"), P(1, &no_server)));
  EACH(2, recore_server_address(P(0, server), P(1, &text)));
  EACH(2, recore_reshard(P(0, "{}"), P(1, &text)));
  EACH(2, recore_list_checkpoints(P(0, "x"), P(1, &text)));
  EACH(2, recore_freeze(P(0, "{}"), P(1, &text)));
  EACH(3, recore_store_freeze(P(0, store), P(1, "{}"), P(2, &text)));
  EACH(3, recore_store_open_bytes(P(0, &found), 1, P(1, "{}"), P(2, &no_store)));
  EACH(3, recore_hash(P(0, &found), 1, P(1, offsets), 2, P(2, &key), 1));
  EACH(1, recore_hash_arrow(P(0, (ArrowArrayStream*)&key), &key, 1));
  EACH(2, recore_table_arrow_stream(P(0, table), P(1, (ArrowArrayStream*)&key)));
  NULLED(recore_server_close(NULL));
  NULLED(recore_server_abandon(NULL));
  NULLED(recore_set_interrupt(NULL));
  NULLED(recore_store_flush(NULL));
  NULLED(recore_store_close(NULL));
  EACH(2, recore_table_info(P(0, table), P(1, &text)));
  EACH(2, recore_table_configure(P(0, table), P(1, "{}")));
  EACH(3, recore_table_offer(P(0, table), P(1, "{}"), P(2, &(bool){false})));
  EACH(5, recore_table_gradients(P(0, table), P(1, &key), 1, P(2, &(uint32_t){0}), 1, P(3, &row), 1,
                                 P(4, &size)));
  NULLED(recore_table_schedule_lr(NULL, 1, 1, true));
  NULLED(recore_apply_gradients(NULL, 1));
  NULLED(recore_table_set_lr(NULL, 1));
  NULLED(recore_table_set_steps(NULL, 1));
  NULLED(recore_table_clear(NULL));
  NULLED(recore_call_new(NULL));
  NULLED(recore_call_set_padding(NULL, 0));
  NULLED(recore_call_set_stride(NULL, 1));
  NULLED(recore_call_set_missing_zeros(NULL));
  NULLED(recore_call_set_state_in(NULL, &row, 1));
  NULLED(recore_call_run(NULL));
  NULLED(recore_future_done(NULL, &(bool){false}));
  NULLED(recore_future_wait(NULL, 0));
  recore_store_free(NULL);
  recore_table_free(NULL);
  recore_call_free(NULL);
  recore_future_free(NULL);
  recore_scan_free(NULL);
  recore_server_free(NULL);
  recore_text_free(NULL);

  CHECK(len(table) == 0);
  FAILS(RECORE_NOT_FOUND, "no table named \"x\"", recore_store_table(store, "x", &no_table));
  recore_server_free(server);
  recore_scan_free(scan);
  recore_call_free(call);
  recore_table_free(table);
}

static void test_bad_settings(recore_store* store) {
  recore_table* table;
  recore_store* other;
  INVALID("bad options", recore_store_open("{", &other));
  INVALID("unknown field `thread`", recore_store_open("{\"thread\": 1}", &other));
  INVALID("JSON object", recore_store_create_table(store, "t", 1, "[]", false, &table));
  INVALID("not UTF-8", recore_store_create_table(store, "\xff", 1, "{}", false, &table));
  INVALID("width", recore_store_create_table(store, "t", 0, "{}", false, &table));
  INVALID("width", recore_store_create_table(store, "t", SIZE_MAX, "{}", false, &table));
  INVALID("unknown field `alpha`",
          recore_store_create_table(store, "t", 1, "{\"optimizer\": {\"kind\": \"sgd\", \"alpha\": 1}}",
                                    false, &table));
  FAILS(RECORE_ALREADY_EXISTS, "width 2", recore_store_create_table(store, "rows", 3, ADAGRAD, true, &table));
}

static void test_changing_settings(recore_store* store) {
  recore_table* table = new_table(store, "configured", 1, "{}");
  const recore_table* const tables[] = {table};
  const uint64_t keys[] = {7, UINT64_MAX, 7};
  const float grads[] = {1, 2, 3};
  bool inherits;
  OK(recore_table_offer(table, "{\"optimizer\": {\"kind\": \"sgd\", \"lr\": 1, \"momentum\": 0.5}}",
                        &inherits));
  OK(recore_table_schedule_lr(table, 0.5, 1, true));
  recore_call* call = new_call();
  OK(recore_call_add_accumulate(call, table, keys, 3, grads, 3));
  OK(recore_call_run(call));
  recore_call_free(call);
  OK(recore_apply_gradients(tables, 1));
  CHECK(inherits && first_value(table, 7) == -2);

  uint64_t* distinct = malloc(2 * sizeof(uint64_t));
  uint32_t* counts = malloc(2 * sizeof(uint32_t));
  float* sums = malloc(2 * sizeof(float));
  size_t count;
  INVALID("", recore_table_gradients(table, distinct, 1, counts, 1, sums, 1, &count));
  INVALID("", recore_table_gradients(table, distinct, 2, counts, 2, sums, 1, &count));
  OK(recore_table_gradients(table, distinct, 2, counts, 2, sums, 2, &count));
  CHECK(count == 2 && distinct[0] == UINT64_MAX && counts[1] == 2 && sums[1] == 4);
  free(distinct), free(counts), free(sums);

  INVALID("unknown field `width`", recore_table_configure(table, "{\"width\": 2}"));
  OK(recore_table_configure(table, ADAGRAD));
  OK(recore_table_offer(table, SGD, &inherits));
  OK(recore_step(tables, 1));
  CHECK(!inherits && first_value(table, 7) == -3);
  char* info;
  OK(recore_table_info(table, &info));
  CHECK(strstr(info, "\"optimizer_steps\":1") != NULL);
  recore_text_free(info);
  recore_table_free(table);
}

static void test_handles_outlive_one_another(void) {
  recore_store *store, *found;
  OK(recore_store_open("{\"name\": \"shared\"}", &store));
  recore_table *table = new_table(store, "t", 1, SGD), *dropped = new_table(store, "dropped", 1, SGD);
  OK(recore_store_drop_table(store, "dropped"));
  FAILS(RECORE_NOT_FOUND, "dropped", recore_table_clear(dropped));
  recore_store_free(store);
  OK(recore_table_update(table, (uint64_t[]){1}, 1, (float[]){1}, 1));
  OK(recore_store_find("shared", &found));
  OK(recore_store_close(found));
  OK(recore_store_close(found));
  recore_store_free(found);
  FAILS(RECORE_CLOSED, "closed", recore_table_update(table, NULL, 0, NULL, 0));
  FAILS(RECORE_NOT_FOUND, "shared", recore_store_find("shared", &found));
  recore_table_free(table);
  recore_table_free(dropped);
}

static void* train(void* table) {
  CHECK(!strcmp(recore_last_error(), ""));
  for (int step = 0; step < 500; step++) OK(recore_table_update(table, (uint64_t[]){1}, 1, (float[]){-1}, 1));
  return NULL;
}

static void use_after_fork(void* table) {
  FAILS(RECORE_FORKED, "fork", recore_table_clear(table));
  recore_table_free(table);
}

static void test_threads_and_fork(recore_store* store) {
  recore_table* table = new_table(store, "threads", 1, SGD);
  pthread_t threads[4];
  for (int n = 0; n < 4; n++) CHECK(!pthread_create(&threads[n], NULL, train, table));
  for (int n = 0; n < 4; n++) CHECK(!pthread_join(threads[n], NULL));
  CHECK(exit_status_of(use_after_fork, table) == 0);
  CHECK(first_value(table, 1) == 2000);
  recore_table_free(table);
}

static recore_status open_at(const char* folder, const char* more, recore_store** store) {
  char options[256];
  snprintf(options, sizeof options, "{\"path\": \"%s\"%s}", folder, more);
  return recore_store_open(options, store);
}

static bool has_and_free(char* json, const char* words) {
  const bool has = strstr(json, words);
  recore_text_free(json);
  return has;
}

static int remove_entry(const char* path, const struct stat* status, int kind, struct FTW* place) {
  (void)status, (void)kind, (void)place;
  return remove(path);
}

static void test_checkpoints(void) {
  char folder[] = "/tmp/recore-XXXXXX", copy[32], *json;
  snprintf(copy, sizeof copy, "%s/copy", mkdtemp(folder));
  recore_store *store, *reader;
  recore_table* served;
  recore_future* future;
  bool moved;
  FAILS(RECORE_NOT_FOUND, "no store", open_at(folder, ", \"create\": false", &store));
  OK(open_at(folder, ", \"memory\": 1", &store));
  FAILS(RECORE_LOCKED, "another writer", open_at(folder, "", &reader));
  recore_table* table = new_table(store, "t", 1, "{\"dtype\": \"f16\"}");
  OK(recore_table_write(table, (uint64_t[]){7}, 1, (float[]){1}, 1));
  OK(recore_store_checkpoint(store, "{\"name\": \"one\", \"metadata\": [1.50]}", &json));
  CHECK(has_and_free(json, "\"metadata\":[1.50]"));
  INVALID("unknown field", recore_store_checkpoint(store, "{\"nam\": 1}", &json));
  INVALID("null", recore_store_checkpoint_start(store, "{}", NULL, &json));

  OK(open_at(folder, ", \"read_only\": true, \"follow\": 0", &reader));
  OK(recore_store_table(reader, "t", &served));
  FAILS(RECORE_READ_ONLY, "read-only", recore_table_clear(served));
  OK(recore_table_write(table, (uint64_t[]){7}, 1, (float[]){2}, 1));
  OK(recore_store_checkpoint_start(store, "{}", &future, &json));
  CHECK(has_and_free(json, "\"id\":2"));
  OK(recore_future_wait(future, INFINITY));
  recore_future_free(future);
  CHECK(first_value(served, 7) == 1);
  OK(recore_store_refresh(reader, &moved));
  CHECK(moved && first_value(served, 7) == 2);

  OK(recore_store_copy_checkpoint(store, copy, ""));
  OK(recore_store_rollback(store, "one"));
  OK(recore_store_drop_checkpoint(store, "2"));
  OK(recore_store_compact(store));
  OK(recore_store_checkpoints(store, &json));
  CHECK(!has_and_free(json, "\"id\":2") && first_value(table, 7) == 1);
  OK(recore_table_clear(table));
  OK(recore_store_abandon(store));
  OK(recore_store_refresh(reader, &moved));
  CHECK(moved && first_value(served, 7) == 1);
  recore_store_free(store);
  OK(open_at(copy, "", &store));
  OK(recore_store_current_checkpoint(store, &json));
  CHECK(has_and_free(json, "\"id\":2"));

  recore_store_free(store);
  recore_store_free(reader);
  recore_table_free(table);
  recore_table_free(served);
  CHECK(!nftw(folder, remove_entry, 4, FTW_DEPTH));
}

static void start_shards(const char* folder, recore_server* servers[2]) {
  for (int n = 0; n < 2; n++) {
    char options[64];
    snprintf(options, sizeof options, "{\"path\": \"%s/%d\", \"log\": false}", folder, n);
    OK(recore_server_start(options, &servers[n]));
  }
}

static recore_status connect_to(recore_server* servers[2], const char* more, recore_store** store) {
  char options[256], *addresses[2];
  for (int n = 0; n < 2; n++) OK(recore_server_address(servers[n], &addresses[n]));
  snprintf(options, sizeof options, "{\"servers\": [\"%s\", \"%s\"]%s}", addresses[0], addresses[1], more);
  for (int n = 0; n < 2; n++) recore_text_free(addresses[n]);
  return recore_store_connect(options, store);
}

static void test_bad_options_of_servers(void) {
  recore_server* server;
  recore_store* store;
  char* json;
  INVALID("no option \"port\"", recore_server_start("{\"port\": 1}", &server));
  INVALID("HOST:PORT", recore_server_start("{\"listen\": \"nowhere\"}", &server));
  INVALID("servers, not 0", recore_store_connect("{}", &store));
  INVALID("unknown field `path`", recore_store_connect("{\"path\": \"x\"}", &store));
  INVALID("missing field `to`", recore_reshard("{\"from\": []}", &json));
}

static void serve_after_fork(void* server) {
  FAILS(RECORE_FORKED, "fork", recore_server_close(server));
  recore_server_free(server);
}

static bool always(void) { return true; }

// It comes last, since the interrupt cannot be taken back.
static void test_servers(void) {
  char folder[] = "/tmp/recore-XXXXXX", text[256], *json;
  recore_server* servers[2];
  recore_store* store;
  start_shards(mkdtemp(folder), servers);
  OK(connect_to(servers, "", &store));
  test_rows(store);
  test_one_call_for_two_tables(store);
  test_wrong_lengths(store);
  test_threads_and_fork(store);
  CHECK(exit_status_of(serve_after_fork, servers[0]) == 0);
  recore_table* table = new_table(store, "saved", 1, SGD);
  OK(recore_table_write(table, (uint64_t[]){7}, 1, (float[]){1}, 1));
  OK(recore_store_checkpoint(store, "{\"name\": \"one\"}", &json));
  recore_text_free(json);
  OK(recore_table_write(table, (uint64_t[]){7}, 1, (float[]){2}, 1));
  recore_table_free(table);
  recore_store_free(store);

  // Abandoning the second server saves nothing.
  OK(recore_server_abandon(servers[1]));
  OK(recore_server_close(servers[0]));
  OK(recore_server_close(servers[0]));
  for (int n = 0; n < 2; n++) recore_server_free(servers[n]);
  start_shards(folder, servers);
  FAILS(RECORE_LOST_UPDATES, "shard 1", connect_to(servers, "", &store));
  OK(connect_to(servers, ", \"recover\": true", &store));
  OK(recore_store_table(store, "saved", &table));
  CHECK(first_value(table, 7) == 1);

  for (int n = 0; n < 2; n++) OK(recore_server_abandon(servers[n]));
  OK(recore_set_interrupt(always));
  FAILS(RECORE_ALREADY_EXISTS, "already", recore_set_interrupt(always));
  FAILS(RECORE_INTERRUPTED, "interrupted", recore_table_len(table, &(uint64_t){0}));
  for (int n = 0; n < 2; n++) recore_server_free(servers[n]);
  recore_store_free(store);
  recore_table_free(table);

  snprintf(text, sizeof text, "{\"from\": [\"%s/0\", \"%s/1\"], \"to\": [\"%s/whole\"]}", folder, folder,
           folder);
  OK(recore_reshard(text, &json));
  CHECK(has_and_free(json, "\"name\":\"one\""));
  snprintf(text, sizeof text, "%s/whole", folder);
  OK(recore_list_checkpoints(text, &json));
  CHECK(has_and_free(json, "\"head\":1"));
  OK(open_at(text, "", &store));
  OK(recore_store_table(store, "saved", &table));
  CHECK(first_value(table, 7) == 1);
  recore_store_free(store);
  recore_table_free(table);
  CHECK(!nftw(folder, remove_entry, 4, FTW_DEPTH));
}

int main(void) {
  test_the_sanitizer_watches_the_library();
  recore_store* store = new_store();
  test_rows(store);
  test_one_call_for_two_tables(store);
  test_wrong_lengths(store);
  test_nulls(store);
  test_bad_settings(store);
  test_changing_settings(store);
  test_handles_outlive_one_another();
  test_threads_and_fork(store);
  recore_store_free(store);
  test_checkpoints();
  test_bad_options_of_servers();
  test_servers();
  printf("C ABI of recore %s: %d checks held\n", recore_version(), checks);
  return 0;
}

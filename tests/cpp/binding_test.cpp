// Every wrapper in recore.hpp. It keeps its stores in the current directory.
#include <array>
#include <chrono>
#include <climits>
#include <cmath>
#include <map>
#include <numeric>
#include <type_traits>
#if __cplusplus >= 202002L
#include <span>
#endif

#include "check.hpp"

namespace {

using namespace std::string_literals;
using recore::Call;
using recore::Pooling;
using recore::Span;
using recore::Store;
using recore::Table;
using Bytes = std::vector<uint8_t>;
using Offsets = std::vector<int64_t>;

constexpr const char* sgd = R"({"optimizer": {"kind": "sgd", "lr": 1}})";
constexpr const char* adagrad = R"({"optimizer": {"kind": "adagrad", "lr": 1}})";

static_assert(std::is_convertible_v<recore::Error*, std::runtime_error*>);
static_assert(std::is_convertible_v<const Keys&, Span<const uint64_t>>);
static_assert(std::is_convertible_v<Floats, Span<const float>>);
static_assert(!std::is_convertible_v<std::vector<int>&, Span<const uint64_t>>);
static_assert(!std::is_convertible_v<std::vector<double>&, Span<const uint64_t>>);
static_assert(!std::is_convertible_v<std::vector<double>&, Span<const float>>);
static_assert(!std::is_convertible_v<const Floats&, Span<float>>);
static_assert(!std::is_convertible_v<Floats, Span<float>>);
static_assert(!std::is_copy_constructible_v<Call> && !std::is_copy_constructible_v<recore::Future>);

template <typename In, typename Out = Floats&, typename = Call&>
constexpr bool call_takes = false;
template <typename In, typename Out>
constexpr bool
    call_takes<In, Out, decltype(Call().read(Table(nullptr), std::declval<In>(), std::declval<Out>()))> =
        true;

static_assert(call_takes<Keys&> && call_takes<const int64_t (&)[2]> && call_takes<Span<long>, Span<float>>);
static_assert(!call_takes<Keys> && !call_takes<const Keys> && !call_takes<std::array<int64_t, 2>>);
static_assert(!call_takes<Keys&, Floats> && !call_takes<Keys&, const Floats&>);
static_assert(!std::is_invocable_v<decltype(&Call::bags), Call&, Offsets, Pooling>);
static_assert(!std::is_invocable_v<decltype(&Call::weights), Call&, Floats>);
static_assert(!std::is_invocable_v<decltype(&Call::state_in), Call&, Floats>);
#if __cplusplus >= 202002L
static_assert(call_takes<std::span<const long long>, std::span<float, 4>>);
#endif

void tables_read_write_and_train() {
  const Table table = Store::open().create_table("t", 2, sgd);
  const long long wide[] = {-1, LLONG_MIN};
  table.write(wide, std::array<float, 4>{1, 2, 3, 4});
  Floats row(2);
  table.read(std::vector<uint64_t>{UINT64_MAX}, {row.data(), 2});
  CHECK(row == Floats{1, 2});
  CHECK(table.width() == 2 && table.state_width() == 0 && table.size() == 2);

  table.set_lr(0.5);
  table.set_steps(9);
  table.update(Keys{-1, -1}, Floats{1, 0, 1, 8});
  table.prefetch(wide);
  CHECK(rows(table, {-1, LLONG_MIN, 5}) == Floats{0, -2, 3, 4, 0, 0});
  CHECK(table.lr() == 0.5 && table.steps() == 10);
  CHECK(has(table.settings(), R"("kind":"sgd")") && has(table.stats(), R"("steps":10)"));
  table.configure(R"({"lr": 0.25})");
  CHECK(table.lr() == 0.25 && has(table.info(), R"("base_lr":0.25)"));

  Floats pooled(4);
  table.pool(wide, Offsets{0, 0, 2}, Pooling::sum, pooled);
  CHECK(pooled == Floats{0, 0, 3, 2});
  table.pool(wide, std::vector<size_t>{0, 2, 2}, Pooling::mean, pooled);
  CHECK(pooled == Floats{1.5, 1, 0, 0});

  CHECK(table.erase(Keys{-1, 5}) == 1);
  Bytes found(2);
  table.contains(wide, found);
  CHECK(found == Bytes{0, 1});
  table.clear();
  table.read({}, {});
  CHECK(table.size() == 0);
}

void stores_find_and_drop_tables() {
  const Store store = Store::open(R"({"name": "mine"})");
  const Table table = store.create_table("t", 1);
  Store::find("mine").table("t").write(Keys{1}, Floats{7});
  CHECK(rows(store.create_table("t", 1, "{}", true), {1}) == Floats{7});
  CHECK_THROWS(RECORE_ALREADY_EXISTS, "\"t\"", store.create_table("t", 1));
  CHECK(has(store.stats(), R"("name":"mine")") && has(Store::find().stats(), R"("name":"default")"));

  recore_table* handle = nullptr;
  CHECK(recore_store_table(store.handle(), "t", &handle) == RECORE_OK);
  CHECK(Table(handle).size() == 1);

  store.drop_table("t");
  CHECK_THROWS(RECORE_NOT_FOUND, "", table.size());
  store.close();
  CHECK_THROWS(RECORE_CLOSED, "", store.stats());
}

void a_call_takes_every_option() {
  const Store store = Store::open();
  const Table a = store.create_table("a", 1, adagrad);
  const Table b = store.create_table("b", 1, R"({"init": {"kind": "constant", "value": 9}})");
  const Keys keys{1, -1};
  const Floats values{1, 2}, state{7, 16}, weights{10, 100}, grads{3, 3};
  const Offsets offsets{0, 2};
  Call().write(a, keys, values).state_in(state).run();

  Floats out(4), state_out(2);
  Bytes found(2, 5);
  Call read;
  read.read(a, keys, {out.data(), 3}).stride(2).state_out(state_out);
  read.read(b, keys, {out.data() + 1, 3}).stride(2).found(found).run();
  CHECK(out == Floats{1, 9, 2, 9} && state_out == state && found == Bytes{0, 0});
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "got \"gpu\"", read.device("gpu"));
  read.device("cpu").missing_zeros().run();
  CHECK(out == Floats{1, 0, 2, 0});

  Floats bag(1);
  Call().read(a, keys, bag).bags(offsets).weights(weights).run();
  CHECK(bag[0] == 210);
  Call().read(a, keys, bag).bags(offsets, Pooling::mean).run();
  CHECK(bag[0] == 1.5f);
  Call().update(a, keys, grads).padding(-1).run();
  CHECK(rows(a, keys) == Floats{0.25, 2});
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "one kind", read.write(a, keys, values));
}

void a_framework_gives_a_table_its_rule_and_rate() {
  const auto table = Store::open().create_table("t", 1);
  CHECK(table.offer(R"({"optimizer": {"kind": "sgd", "lr": 1}})"));
  table.schedule_lr(0.5, 1, true);
  const Keys twice{7, 7};
  const Floats grads{1, 3};
  Call().accumulate(table, twice, grads).run();
  recore::apply_gradients({table});
  CHECK(rows(table, {7}) == Floats{-2});
  Keys keys(1);
  Floats sums(1);
  std::vector<std::uint32_t> counts(1);
  CHECK(table.gradients(keys, counts, sums) == 1 && keys[0] == 7 && counts[0] == 2 && sums[0] == 4);
}

void gathered_gradients_make_one_step() {
  const Store store = Store::open();
  const Table a = store.create_table("a", 1, sgd), b = store.create_table("b", 1, sgd);
  const Keys key{7};
  const Floats three{3}, four{4};
  Call gather;
  gather.accumulate(a, key, three).accumulate(b, key, four).run();
  CHECK(recore::gradient_norm({a, b}) == 5 && recore::gradient_norm({a, b}, INFINITY) == 4);
  recore::scale_gradients({a, b}, 2);
  recore::discard({b});
  CHECK(a.size() == 0);
  recore::step({a, b});
  CHECK(rows(a, key) == Floats{-6} && b.size() == 0);
}

void futures_wait_and_report() {
  const Store store = Store::open(R"({"memory": "4MiB"})");
  const Table table = store.create_table("t", 64, sgd);
  const Keys key{7};
  const Floats grad(64, 1);
  Floats out(64);
  Call().update(table, key, grad).start();
  const recore::Future read = Call().read(table, key, out).start();
  read.wait();
  CHECK(out == Floats(64, -1) && read.done() && read.wait_for(std::chrono::seconds(-1)));

  Call().update(table, key, grad).start();
  Call().read(table, key, out).start();
  CHECK(out == Floats(64, -2));

  Keys many(1 << 15);
  std::iota(many.begin(), many.end(), 0);
  const Floats too_much(many.size() * 64);
  Call write;
  write.write(table, many, too_much);
  const recore::Future refused = write.start();
  CHECK_THROWS(RECORE_OUT_OF_MEMORY, "", while (!refused.wait_for(std::chrono::seconds(0))){});
  CHECK_THROWS(RECORE_OUT_OF_MEMORY, "", write.start().wait());
  write.start();
  CHECK_THROWS(RECORE_OUT_OF_MEMORY, "", store.flush());
}

void a_scan_gives_every_row() {
  const Table table = Store::open().create_table("t", 1, adagrad);
  table.update(Keys{-1, 2, 3}, Floats{1, -2, 3});
  std::map<long long, Floats> seen;
  Keys keys(2);
  Floats values(2), state(2);
  recore::Scan scan(table);
  while (const size_t count = scan.next(keys, values, state)) {
    for (size_t at = 0; at < count; ++at) seen[keys[at]] = {values[at], state[at]};
  }
  CHECK(seen == decltype(seen){{-1, {-1, 1}}, {2, {1, 4}}, {3, {-1, 9}}});
  CHECK(recore::Scan(table).next(keys, values) > 0);
}

float saved_in(const std::string& path) {
  return rows(Store::open(R"({"read_only": true, "path": ")" + path + "\"}").table("t"), {1})[0];
}

void checkpoints_are_taken_followed_and_copied() {
  const Store writer = Store::open(R"({"path": "store"})");
  const Table table = writer.create_table("t", 1);
  CHECK(writer.current_checkpoint() == "null");
  table.write(Keys{1}, Floats{1});
  const std::string first = writer.checkpoint(R"({"name": "first"})");
  const Store reader = Store::open(R"({"path": "store", "read_only": true, "follow": 0})");
  CHECK(has(first, "first") && reader.current_checkpoint() == first && !reader.refresh());

  table.write(Keys{1}, Floats{2});
  const auto [second, written] = writer.checkpoint_start(R"({"name": "second"})");
  written.wait();
  CHECK(reader.refresh() && rows(reader.table("t"), {1}) == Floats{2});
  CHECK(has(second, "second") && writer.checkpoints() == "[" + first + "," + second + "]");

  writer.copy_checkpoint("old", "first");
  writer.copy_checkpoint("new");
  CHECK(saved_in("old") == 1 && saved_in("new") == 2);
  writer.rollback("first");
  writer.drop_checkpoint("second");
  CHECK(rows(table, {1}) == Floats{1} && !has(writer.checkpoints(), "second"));

  table.write(Keys{1}, Floats{3});
  writer.compact();
  table.write(Keys{1}, Floats{4});
  writer.abandon();
  CHECK(saved_in("store") == 3);
}

void closing_or_destroying_saves_changes() {
  Store::open(R"({"path": "closed"})").create_table("t", 1).write(Keys{1}, Floats{1});
  CHECK(saved_in("closed") == 1);
  const Store store = Store::open(R"({"path": "closed"})");
  store.table("t").write(Keys{1}, Floats{2});
  recore::prepare_exit();
  CHECK(saved_in("closed") == 2);
  store.table("t").write(Keys{1}, Floats{3});
  store.close();
  CHECK(saved_in("closed") == 3);
}

void text_with_a_nul_is_refused() {
  const Store store = Store::open(R"({"path": "nul", "name": "a"})");
  store.create_table("a", 1);
  store.checkpoint(R"({"name": "a"})");
  const std::string name = "a\0b"s, json = "{}\0b"s;
#define CHECK_NUL(call) CHECK_THROWS(RECORE_INVALID_ARGUMENT, "NUL", call)
  CHECK_NUL(Store::open(json));
  CHECK_NUL(Store::find(name));
  CHECK_NUL(store.create_table(name, 1));
  CHECK_NUL(store.create_table("b", 1, json));
  CHECK_NUL(store.table(name));
  CHECK_NUL(store.drop_table(name));
  CHECK_NUL(store.checkpoint(json));
  CHECK_NUL(store.checkpoint_start(json));
  CHECK_NUL(store.rollback(name));
  CHECK_NUL(store.drop_checkpoint(name));
  CHECK_NUL(store.copy_checkpoint(name));
  CHECK_NUL(store.copy_checkpoint("b", name));
  CHECK(store.table(std::string_view("ab", 1)).width() == 1);
}

template <typename Owner>
Owner& moved_from(Owner&& owner) {
  const Owner taker = std::move(owner);
  return owner;
}

void misuse_throws() {
  const Table table = Store::open().create_table("t", 2);
  Keys keys{1};
  Floats row(2), too_short(1);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "out", table.read(keys, too_short));
  CHECK_THROWS(RECORE_NON_FINITE, "", table.update(keys, Floats{0, NAN}));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "no parts", Call().stride(1));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "store is null", moved_from(Store::open()).stats());
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "table is null", moved_from(Table(table)).read(keys, row));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "call is null", moved_from(Call()).run());
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "future is null", moved_from(Call().start()).wait());
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "scan is null", moved_from(recore::Scan(table)).next(keys, row));
}

void large_calls_use_the_programs_thread_pool() {
  static size_t wanted = 0;
  const Table table = Store::open(R"({"threads": 2})").create_table("t", 64);
  table.write(Keys{1}, Floats(64, 7));
  const auto on_this_thread = [](size_t threads, void (*task)(void*), void* context) {
    wanted = threads;
    task(context);
    return true;
  };
  for (const bool lends : {true, false}) {
    wanted = 0;
    recore::set_thread_pool(lends ? +on_this_thread : nullptr);
    CHECK(rows(table, Keys(5000, 1)) == Floats(5000 * 64, 7) && wanted == (lends ? 2 : 0));
  }
}

}  // namespace

int main() {
  tables_read_write_and_train();
  stores_find_and_drop_tables();
  a_call_takes_every_option();
  gathered_gradients_make_one_step();
  a_framework_gives_a_table_its_rule_and_rate();
  futures_wait_and_report();
  a_scan_gives_every_row();
  checkpoints_are_taken_followed_and_copied();
  closing_or_destroying_saves_changes();
  text_with_a_nul_is_refused();
  misuse_throws();
  large_calls_use_the_programs_thread_pool();
  std::puts(std::string(recore::version()).c_str());
}

// The ops that save and restore whole tables in checkpoints and saved models.
#include <algorithm>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <tuple>

#include "background.hpp"
#include "handle.hpp"

namespace recore::tensorflow {
namespace {

// In JSON that recore wrote, and so without spaces: what lies between `start` and the next `end`.
std::string part_of(const std::string& json, const std::string& start, char end) {
  const size_t before = json.find(start), first = before + start.size();
  const size_t last = before == std::string::npos ? before : json.find(end, first);
  if (last == std::string::npos) refuse("the saved table's settings are damaged, or from a later release");
  return json.substr(first, last - first);
}

// `strtod` takes the locale's decimal point.
double number_in(std::string json) {
  std::replace(json.begin(), json.end(), '.', *std::localeconv()->decimal_point);
  return std::strtod(json.c_str(), nullptr);
}

const std::string kRestored = "restored rows";

// Empty if there is no such table.
std::optional<Table> find(const Handle& handle) {
  const Store store = Store::find(handle.store);
  try {
    return store.table(handle.name);
  } catch (const Error& error) {
    if (error.status() != RECORE_NOT_FOUND) throw;
    return std::nullopt;
  }
}

// A new store, which lives as long as this kernel or any copy of the handle. A session runs the op at each
// step, and gets the same store. Only an import makes its table, so a model that lacks its rows cannot run.
class Create {
 public:
  explicit Create(const Attributes&) : handle_(create()) {}

  void operator()(Run& run) const { run.output(handle_); }

 private:
  static constexpr int64_t kHandleBytes = 64;

  struct Owner {
    alignas(64) char handle[kHandleBytes];  // TensorFlow would copy it, and free this, were it less aligned.
    Store store;
  };

  static Tensor create() {
    std::unique_ptr<Owner> owner(new Owner{{}, Store::open()});
    const std::string store = part_of(owner->store.stats(), R"("name":")", '"');
    (store + '\0' + kRestored).copy(owner->handle, kHandleBytes);
    const auto free = [](void*, size_t, void* owner) { delete static_cast<Owner*>(owner); };
    char* handle = owner->handle;
    return Tensor(TF_NewTensor(TF_UINT8, &kHandleBytes, 1, handle, kHandleBytes, free, owner.release()));
  }

  Tensor handle_;
};

struct Export {
  explicit Export(const Attributes&) {}

  // TensorFlow exports before it imports, to learn the types. No import takes these.
  static void give_nothing(Run& run) {
    run.output<int64_t>({0});
    run.output<float>({0, 0});
    run.output<float>({0, 0});
    run.output<int64_t>({0});
    run.output<double>({0});
    run.output<char>({0});
  }

  // So that equal tables save equal tensors.
  static std::vector<int64_t> sorted_keys(const Table& table) {
    std::vector<int64_t> keys, batch(std::max<size_t>(1, (1 << 18) / table.width()));
    std::vector<float> rows(batch.size() * table.width());
    Scan scan(table);
    while (const size_t count = scan.next(batch, rows))
      keys.insert(keys.end(), batch.begin(), batch.begin() + count);
    std::sort(keys.begin(), keys.end());
    return keys;
  }

  void operator()(Run& run) const {
    const Handle handle(run.input());
    if (handle.name == kRestored && !find(handle)) return give_nothing(run);
    BackgroundSteps::all().finish(handle.store);
    const Table table = handle.table();
    // Taken first, so that it names no other client's change that the rows lack.
    const std::string info = table.info();
    const std::vector<int64_t> keys = sorted_keys(table);
    const int64_t count = keys.size();
    std::copy(keys.begin(), keys.end(), run.output<int64_t>({count}).data());
    const auto rows = run.output<float>({count, int64_t(table.width())});
    const auto state = run.output<float>({count, int64_t(table.state_width())});
    Call().read(table, keys, rows).state_out(state).run();
    *run.output<int64_t>({}).data() = std::stoll(part_of(info, R"("optimizer_steps":)", ','));
    *run.output<double>({}).data() = number_in(part_of(info, R"("base_lr":)", ','));
    const std::string settings = table.settings() + '\n' + info;
    std::copy(settings.begin(), settings.end(), run.output<char>({int64_t(settings.size())}).data());
  }
};

// The JSON object in this field of the settings. These objects do not nest.
std::string object_in(const std::string& settings, const std::string& field) {
  return "{\"" + field + "\":{" + part_of(settings, '"' + field + "\":{", '}') + "}}";
}

// The kind, and which of the settings that add to a row's state, or change its meaning, are on.
std::tuple<std::string, bool, bool, bool, bool> optimizer_in(const std::string& settings) {
  const auto has = [&](const char* text) { return settings.find(text) != std::string::npos; };
  const bool has_momentum = has(R"("momentum":)") && !has(R"("momentum":0.0,)");
  return {part_of(settings, R"("optimizer":{"kind":")", '"'), has_momentum,
          has_momentum && has(R"("keras":true)"), has(R"("centered":true)"), has(R"("amsgrad":true)")};
}

// Calls `visit(first, count)` for as many rows at a time as a server takes in one call.
template <typename Visit>
void in_batches(const Handle& handle, const Table& table, size_t rows, Visit visit) {
  const std::string stats = Store::find(handle.store).stats(), field = R"("max_call":)";
  size_t bytes = 16 << 20;
  // One shard may get all of a write's rows, with headers besides.
  for (size_t at = stats.find(field); at != std::string::npos; at = stats.find(field, at + 1))
    bytes = std::min<size_t>(bytes, std::strtoull(&stats[at + field.size()], nullptr, 10) / 2);
  const size_t batch = std::max<size_t>(1, bytes / (8 + 4 * (table.width() + table.state_width())));
  for (size_t first = 0; first < rows; first += batch) visit(first, std::min(batch, rows - first));
}

// Checks all that it can, and then replaces a table's contents.
struct Import {
  explicit Import(const Attributes&) {}

  void operator()(Run& run) const {
    const Handle handle(run.input());
    const auto keys = run.input().vector<int64_t>("the saved keys");
    const Tensor& any_rows = run.input();
    const Tensor& any_state = run.input();
    const int64_t steps = run.input().scalar<int64_t>("the saved step count");
    const double lr = run.input().scalar<double>("the saved learning rate");
    // A second line, which format 1 lacks, is the table's info.
    const std::string lines = run.input().bytes(), saved = lines.substr(0, lines.find('\n'));
    const auto inherited = [&](const char* field) {
      return lines.find('"' + std::string(field) + "\":true", saved.size()) != std::string::npos;
    };
    if (steps < 0 || !(lr >= 0)) refuse("the saved step count or learning rate is negative");
    if (any_rows.shape().size() != 2)
      refuse("the saved rows must be a matrix; got shape " + describe(any_rows.shape()));

    const Table origin = Store::open().create_table(handle.name, any_rows.shape()[1], saved);  // Checks them.
    const auto found = find(handle);
    const Table table =
        found ? *found : Store::find(handle.store).create_table(handle.name, origin.width(), saved);
    const int64_t count = keys.size();
    const auto rows = any_rows.values<float>("the saved rows", {count, int64_t(table.width())});
    const auto state = any_state.values<float>("the saved state", {count, int64_t(origin.state_width())});
    const std::string most = part_of(table.settings(), R"("max_rows":)", ',');
    if (most != "null" && keys.size() > std::stoull(most))
      refuse(std::to_string(count) + " rows were saved, but the table has max_rows=" + most);

    table.clear();
    if (!found && inherited("optimizer")) table.configure(R"({"optimizer":null})");
    const bool is_trainable = part_of(table.settings(), R"("dtype":")", '"') != "int8";
    const bool inherits = is_trainable && table.offer(object_in(saved, "optimizer"));
    // Keys without a row read from the initializer, so it is part of what was saved.
    if (object_in(saved, "init") != object_in(table.settings(), "init"))
      table.configure(object_in(saved, "init"));
    // Another optimizer's state means nothing to this one, which starts afresh.
    const bool resumes = optimizer_in(saved) == optimizer_in(table.settings());
    if (resumes && inherits == inherited("optimizer") && !inherited("lr")) table.set_lr(lr);
    table.set_steps(resumes ? steps : 0);  // First, since ttl_steps counts from the write.

    in_batches(handle, table, keys.size(), [&](size_t first, size_t size) {
      const auto piece = [&](auto all, size_t each) {
        return decltype(all){all.data() + first * each, size * each};
      };
      Call call;
      call.write(table, piece(keys, 1), piece(rows, origin.width()));
      if (resumes) call.state_in(piece(state, origin.state_width()));
      call.run();
    });
  }
};

// Makes these distinct keys read as these rows, and keeps their optimizer state. The table may have no
// others. Only the rows that differ are written, so a key that reads as it did gains none.
struct Assign {
  explicit Assign(const Attributes&) {}

  void operator()(Run& run) const {
    const Handle handle(run.input());
    const Table table = handle.table();
    const auto keys = run.input().vector<int64_t>("keys");
    const size_t width = table.width(), state_width = table.state_width();
    const auto rows = run.input().values<float>("the matrix", {int64_t(keys.size()), int64_t(width)});
    std::vector<uint8_t> found(keys.size());
    table.contains(keys, found);
    if (table.size() > size_t(std::count(found.begin(), found.end(), 1)))
      refuse(
          "the table has rows for ids outside input_dim, which a matrix or a constraint would pass over; "
          "give the layer an input_dim that covers them, or copy it with get_weights and set_weights");

    in_batches(handle, table, keys.size(), [&](size_t first, size_t size) {
      std::vector<int64_t> changed(keys.data() + first, keys.data() + first + size);
      std::vector<float> now(size * width), state(size * state_width);
      Call().read(table, changed, now).state_out(state).run();
      size_t kept = 0;
      for (size_t at = 0; at < size; ++at) {
        const float* row = rows.data() + (first + at) * width;
        if (std::memcmp(row, &now[at * width], width * sizeof(float)) == 0) continue;
        changed[kept] = changed[at];
        std::copy_n(row, width, now.begin() + kept * width);
        if (kept != at)
          std::copy_n(state.begin() + at * state_width, state_width, state.begin() + kept * state_width);
        ++kept;
      }
      changed.resize(kept), now.resize(kept * width), state.resize(kept * state_width);
      if (kept > 0) Call().write(table, changed, now).state_in(state).run();
    });
  }
};

const bool are_defined = [] {
  const Specs contents = {"keys: int64",  "rows: float", "optimizer_state: float",
                          "steps: int64", "lr: double",  "settings: uint8"};
  const Specs handle = {"handle: uint8"};
  define<Create>({"RecoreCreate", {}, handle, {}});
  define<Export>({"RecoreExport", handle, contents, {}});
  // Saved models of format 1 have the attribute, which nothing reads.
  define<Import>({"RecoreImport", handle + contents, {}, {"may_replace: bool = true"}});
  define<Assign>({"RecoreAssign", handle + Specs{"keys: int64", "rows: float"}, {}, {}});
  return true;
}();

}  // namespace
}  // namespace recore::tensorflow

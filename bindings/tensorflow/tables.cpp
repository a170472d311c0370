// The ops through which checkpoints and saved models carry whole tables.
#include <algorithm>
#include <optional>
#include <tuple>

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

const std::string kRestored = "restored rows";

// Nothing, unless the table is there.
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
    const Table table = handle.table();
    const std::vector<int64_t> keys = sorted_keys(table);
    const int64_t count = keys.size();
    std::copy(keys.begin(), keys.end(), run.output<int64_t>({count}).data());
    const auto rows = run.output<float>({count, int64_t(table.width())});
    const auto state = run.output<float>({count, int64_t(table.state_width())});
    Call().read(table, keys, rows).state_out(state).run();
    *run.output<int64_t>({}).data() = std::stoll(part_of(table.info(), R"("optimizer_steps":)", '}'));
    *run.output<double>({}).data() = table.lr();
    const std::string settings = table.settings();
    std::copy(settings.begin(), settings.end(), run.output<char>({int64_t(settings.size())}).data());
  }
};

std::string initializer_in(const std::string& settings) {
  return '{' + part_of(settings, R"("init":{)", '}') + '}';
}
// The kind, and which of the settings that add to a row's state are on.
std::tuple<std::string, bool, bool, bool> optimizer_in(const std::string& settings) {
  const auto has = [&](const char* text) { return settings.find(text) != std::string::npos; };
  return {part_of(settings, R"("optimizer":{"kind":")", '"'),
          has(R"("momentum":)") && !has(R"("momentum":0.0,)"), has(R"("centered":true)"),
          has(R"("amsgrad":true)")};
}

// Checks all that it can, and then replaces a table's contents.
class Import {
 public:
  explicit Import(const Attributes& node) : may_replace_(node.flag("may_replace")) {}

  void operator()(Run& run) const {
    const Handle handle(run.input());
    const auto keys = run.input().vector<int64_t>("the saved keys");
    const Tensor& any_rows = run.input();
    const Tensor& any_state = run.input();
    const int64_t steps = *run.input().values<int64_t>("the saved step count", {}).data();
    const double lr = *run.input().values<double>("the saved learning rate", {}).data();
    const std::string saved = run.input().bytes();

    Table table = find_or_make(handle, any_rows.shape(), saved);
    const int64_t count = keys.size();
    const auto rows = any_rows.values<float>("the saved rows", {count, int64_t(table.width())});
    const std::string most = part_of(table.settings(), R"("max_rows":)", ',');
    if (most != "null" && keys.size() > std::stoull(most))
      refuse(std::to_string(count) + " rows were saved, but the table has max_rows=" + most);
    // Another optimizer's state means nothing to this one, which starts afresh.
    const bool resumes = optimizer_in(saved) == optimizer_in(table.settings());
    const auto state = resumes
                           ? any_state.values<float>("the saved state", {count, int64_t(table.state_width())})
                           : Span<const float>();
    if (steps < 0 || !(lr >= 0)) refuse("the saved step count or learning rate is negative");
    const double next_lr = resumes ? lr : table.lr();
    table = with_initializer(handle, initializer_in(saved));
    table.set_lr(next_lr);
    table.clear();
    table.set_steps(resumes ? steps : 0);  // First, since ttl_steps counts from the write.

    const size_t width = table.width(), state_width = table.state_width();
    const size_t batch = kWriteFloats / (width + state_width);
    for (size_t first = 0; first < keys.size(); first += batch) {
      const size_t size = std::min(batch, keys.size() - first);
      const auto piece = [&](auto all, size_t each) {
        return decltype(all){all.data() + first * each, size * each};
      };
      Call call;
      call.write(table, piece(keys, 1), piece(rows, width));
      if (resumes) call.state_in(piece(state, state_width));
      call.run();
    }
  }

 private:
  static constexpr size_t kWriteFloats = 1 << 22;

  static Table find_or_make(const Handle& handle, const Shape& rows, const std::string& settings) {
    if (const auto table = find(handle)) return *table;
    if (rows.size() != 2) refuse("the saved rows must be a matrix; got shape " + describe(rows));
    return Store::find(handle.store).create_table(handle.name, rows[1], settings);
  }

  // Keys without a row read from the initializer, so it is part of what was saved.
  Table with_initializer(const Handle& handle, const std::string& saved) const {
    Table table = handle.table();
    std::string settings = table.settings();
    const std::string own = initializer_in(settings);
    if (own == saved) return table;
    if (!may_replace_)
      refuse("the rows were saved with the initializer " + saved + ", but the table has " + own +
             ", so unseen keys would differ");
    settings.replace(settings.find(own), own.size(), saved);
    const size_t width = table.width();
    Store::open().create_table(handle.name, width, settings);  // Checks them before anything is dropped.
    Store store = Store::find(handle.store);
    store.drop_table(handle.name);
    return store.create_table(handle.name, width, settings);
  }

  bool may_replace_;
};

const bool are_defined = [] {
  const Specs contents = {"keys: int64",  "rows: float", "optimizer_state: float",
                          "steps: int64", "lr: double",  "settings: uint8"};
  const Specs handle = {"handle: uint8"};
  define<Create>({"RecoreCreate", {}, handle, {}});
  define<Export>({"RecoreExport", handle, contents, {}});
  define<Import>({"RecoreImport", handle + contents, {}, {"may_replace: bool"}});
  return true;
}();

}  // namespace
}  // namespace recore::tensorflow

// The layers' ops. Each takes any number of parts, and makes one call for each store that they name.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <optional>

#include "background.hpp"
#include "handle.hpp"

namespace recore::tensorflow {
namespace {

// How a part's keys make its rows.
struct Layout {
  std::optional<Pooling> pooling;
  std::optional<int64_t> padding;
};

std::vector<Layout> layouts_of(const Attributes& node) {
  const auto modes = node.integers("modes"), has_padding = node.integers("has_padding");
  const auto paddings = node.integers("paddings");
  std::vector<Layout> layouts(node.integer("N"));
  for (const auto* list : {&modes, &has_padding, &paddings})
    if (list->size() != layouts.size()) refuse("the op needs a mode and a padding for each part");
  for (size_t at = 0; at < layouts.size(); ++at) {
    if (modes[at] != 0) layouts[at].pooling = modes[at] == 1 ? Pooling::sum : Pooling::mean;
    if (has_padding[at]) layouts[at].padding = paddings[at];
  }
  return layouts;
}

// A scalar stands for no weights, and for no offsets: then the bags are the keys' last axis.
class Part {
 public:
  Part(const Tensor& handle, const Tensor& keys, const Tensor& offsets, const Tensor& weights, Layout layout)
      : handle(handle), table(this->handle.table()), keys(keys.values<const uint64_t>()), layout_(layout) {
    shape = keys.shape();
    if (!weights.shape().empty()) weights_ = weights.values<float>("the weights", shape);
    if (layout.pooling && shape.empty())
      refuse("a combiner pools the last axis of the ids, but they have none");
    if (layout.pooling && offsets.shape().empty()) {
      split_evenly();
    } else if (layout.pooling) {
      offsets_ = offsets.vector<int64_t>("offsets");
      if (offsets_.size() == 0) refuse("offsets must have one entry more than there are bags; got none");
      shape = {int64_t(offsets_.size() - 1)};
    }
    shape.push_back(table.width());
  }

  // For the part that was last added to the call.
  void set_options(Call& call) const {
    if (layout_.pooling) call.bags(offsets_, *layout_.pooling);
    if (layout_.pooling && weights_) call.weights(*weights_);
    if (layout_.padding) call.padding(*layout_.padding);
  }

  Span<const float> weights() const { return weights_.value_or(Span<const float>()); }

  const Handle handle;
  const Table table;
  const Span<const uint64_t> keys;
  // The shape of its rows.
  Shape shape;

 private:
  void split_evenly() {
    const int64_t length = shape.back();
    shape.pop_back();
    size_t bags = 1;
    for (const int64_t size : shape) bags *= size;
    even_offsets_.resize(bags + 1);
    for (size_t bag = 0; bag <= bags; ++bag) even_offsets_[bag] = bag * length;
    offsets_ = even_offsets_;
  }

  Layout layout_;
  std::vector<int64_t> even_offsets_;
  Span<const int64_t> offsets_;
  std::optional<Span<const float>> weights_;
};

// Parts point into themselves, so they are kept in a deque, which never moves them.
std::deque<Part> parts_of(Run& run, const std::vector<Layout>& layouts) {
  const size_t count = layouts.size();
  const auto handles = run.inputs(count), keys = run.inputs(count);
  const auto offsets = run.inputs(count), weights = run.inputs(count);
  std::deque<Part> parts;
  for (size_t at = 0; at < count; ++at)
    parts.emplace_back(*handles[at], *keys[at], *offsets[at], *weights[at], layouts[at]);
  return parts;
}

class Lookup {
 public:
  explicit Lookup(const Attributes& node) : layouts_(layouts_of(node)) {}

  void operator()(Run& run) const {
    const auto parts = parts_of(run, layouts_);
    std::map<std::string, Call> calls;
    for (const Part& part : parts) {
      const auto rows = run.output<float>(part.shape);
      part.set_options(calls[part.handle.store].read(part.table, part.keys, rows));
    }
    for (const auto& [store, call] : calls) call.run();
  }

 private:
  std::vector<Layout> layouts_;
};

// The shortest JSON for the number, so that a table's rate reads as the user wrote it.
std::string rate_text(float rate) {
  if (!std::isfinite(rate)) refuse("the learning rate is NaN or infinite");
  char text[32];
  for (int digits = 1; digits <= 9; ++digits) {
    std::snprintf(text, sizeof text, "%.*g", digits, rate);
    if (std::strtof(text, nullptr) == rate) break;
  }
  std::replace(std::begin(text), std::end(text), ',', '.');  // The locale's.
  return text;
}

// Whether the gradients stay finite once multiplied and summed, so that no table can refuse them.
bool are_moderate(Span<const float> values) {
  const auto is_outlier = [&](size_t at) { return !(std::abs(values.data()[at]) < 1e12f); };
  constexpr size_t kBlock = 64;  // At -O2, only a loop of a known length is vectorized.
  size_t at = 0;
  int outliers = 0;
  for (; at + kBlock <= values.size(); at += kBlock)
    for (size_t lane = 0; lane < kBlock; ++lane) outliers |= is_outlier(at + lane);
  for (; at < values.size(); ++at) outliers |= is_outlier(at);
  return !outliers;
}

class Step {
 public:
  explicit Step(const Attributes& node)
      : layouts_(layouts_of(node)),
        rules_(node.texts("rules")),
        optimizer_(node.integer("optimizer")),
        in_background_(node.integer("in_background")) {
    if (rules_.size() != layouts_.size()) refuse("the op needs a rule for each part");
  }

  void operator()(Run& run) const {
    const auto parts = parts_of(run, layouts_);
    const auto grads = run.inputs(parts.size());
    const int64_t number = run.input().scalar<int64_t>("the step's number");
    const float lr = run.input().scalar<float>("lr"), unscaled = run.input().scalar<float>("unscaled");
    const std::string step = R"(,"step":{"id":)" + std::to_string(optimizer_) + R"(,"number":)" +
                             std::to_string(number) + R"(,"lr":)" + rate_text(lr) + R"(,"unscaled":)" +
                             rate_text(unscaled) + "}}";
    std::map<std::string, Call> calls;
    bool in_background = in_background_;
    for (size_t at = 0; at < parts.size(); ++at) {
      const Part& part = parts[at];
      const auto rows = grads[at]->values<float>("grads", part.shape);
      in_background = in_background && are_moderate(rows) && are_moderate(part.weights());
      if (!calls.count(part.handle.store)) BackgroundSteps::all().finish(part.handle.store);
      part.set_options(calls[part.handle.store].update(part.table, part.keys, rows));
      if (!rules_[at].empty()) part.table.offer(R"({"optimizer":)" + rules_[at] + step);
    }
    for (const auto& [store, call] : calls)
      in_background ? BackgroundSteps::all().start(store, call) : run_update(call);
  }

 private:
  // The tables of another store may have taken their step. Dense weights wait for this op.
  static void run_update(const Call& call) {
    try {
      call.run();
    } catch (const Error& error) {
      const std::string untrue = "nothing was changed";
      std::string cause = error.what();
      if (error.status() != RECORE_NON_FINITE || cause.find(untrue) == std::string::npos) throw;
      refuse(
          cause.replace(cause.find(untrue), untrue.size(), "neither it nor any dense weight took this step"));
    }
  }

  std::vector<Layout> layouts_;
  // JSON, or nothing where an earlier part has the same table.
  std::vector<std::string> rules_;
  int64_t optimizer_;
  bool in_background_;
};

struct FinishStep {
  explicit FinishStep(const Attributes&) {}

  void operator()(Run& run) const { BackgroundSteps::all().finish(Handle(run.input()).store); }
};

// Saved models hold these names and signatures: they may only gain attributes that have defaults.
const bool are_defined = [] {
  const Specs parts = {"handles: N * uint8", "keys: N * int64", "offsets: N * int64", "weights: N * float"};
  const Specs layouts = {"N: int >= 1", "modes: list(int)", "has_padding: list(int)", "paddings: list(int)"};
  // An anchor is never read. It is the input that its part's gradient goes to.
  define<Lookup>({"RecoreLookup", parts + Specs{"anchors: N * float"}, {"values: N * float"}, layouts});
  define<Step>({"RecoreStep",
                parts + Specs{"grads: N * float", "number: int64", "lr: float", "unscaled: float"},
                {},
                layouts + Specs{"rules: list(string)", "optimizer: int", "in_background: int = 0"}});
  define<FinishStep>({"RecoreFinishStep", {"handle: uint8"}, {}, {}});
  return true;
}();

}  // namespace
}  // namespace recore::tensorflow

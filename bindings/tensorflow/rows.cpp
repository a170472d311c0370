// The ops that read and change rows. RecstoreEmb* name their table in attributes; Recore* take a handle.
#include <optional>
#include <recore/recstore.hpp>

#include "handle.hpp"

namespace recore::tensorflow {
namespace {

Shape with_width(Shape shape, const Table& table) {
  shape.push_back(table.width());
  return shape;
}

class OnTable {
 public:
  explicit OnTable(const Attributes& node) {
    if (node.has("table")) named_ = {node.text("store"), node.text("table"), size_t(node.integer("width"))};
  }

 protected:
  Table table_of(Run& run) const {
    if (!named_) return Handle(run.input()).table();
    return recstore::framework::detail::table(named_->store, named_->table, named_->width);
  }

 private:
  struct Named {
    std::string store, table;
    size_t width;
  };
  std::optional<Named> named_;
};

struct Read : OnTable {
  using OnTable::OnTable;

  void operator()(Run& run) const {
    const Table table = table_of(run);
    const Tensor& keys = run.input();
    table.read(keys.values<const uint64_t>(), run.output<float>(with_width(keys.shape(), table)));
  }
};

struct Write : OnTable {
  using OnTable::OnTable;

  void operator()(Run& run) const {
    const Table table = table_of(run);
    const Tensor& keys = run.input();
    table.write(keys.values<const uint64_t>(),
                run.input().values<float>("rows", with_width(keys.shape(), table)));
  }
};

struct Update : OnTable {
  using OnTable::OnTable;

  void operator()(Run& run) const {
    const Table table = table_of(run);
    const Tensor& keys = run.input();
    table.update(keys.values<const uint64_t>(),
                 run.input().values<float>("grads", with_width(keys.shape(), table)));
  }
};

class OnBags : public OnTable {
 public:
  explicit OnBags(const Attributes& node)
      : OnTable(node),
        pooling_(node.text("mode") == "mean" ? Pooling::mean : Pooling::sum),
        is_weighted_(node.integer("weight_count") > 0) {
    if (node.integer("weight_count") > 1) refuse("weights must be a list of one tensor, or of none");
  }

 protected:
  // `add(call, table, keys, shape)` adds the call's part, for rows of that shape: one for each bag.
  template <typename Add>
  void call(Run& run, Add add) const {
    const Table table = table_of(run);
    const auto keys = run.input().vector<uint64_t>("keys");
    const auto offsets = run.input().vector<int64_t>("offsets");
    if (offsets.size() == 0) refuse("offsets must have one entry more than there are bags; got none");
    const auto weights = is_weighted_ ? run.input().vector<float>("weights") : Span<const float>();
    Call call;
    add(call, table, keys, with_width({int64_t(offsets.size() - 1)}, table));
    call.bags(offsets, pooling_);
    if (is_weighted_) call.weights(weights);
    call.run();
  }

 private:
  Pooling pooling_;
  bool is_weighted_;
};

struct Pool : OnBags {
  using OnBags::OnBags;

  void operator()(Run& run) const {
    call(run, [&](Call& call, const Table& table, Span<const uint64_t> keys, const Shape& shape) {
      call.read(table, keys, run.output<float>(shape));
    });
  }
};

struct PoolUpdate : OnBags {
  using OnBags::OnBags;

  void operator()(Run& run) const {
    call(run, [&](Call& call, const Table& table, Span<const uint64_t> keys, const Shape& shape) {
      call.update(table, keys, run.input().values<float>("grads", shape));
    });
  }
};

// The C API gives shape functions no integer attributes, so the Python wrappers supply the width.
void shape_of_rows(TF_ShapeInferenceContext* context, TF_Status* status, TF_ShapeHandle* outer) {
  TF_ShapeHandle *row = TF_ShapeInferenceContextVectorFromSize(context, -1), *rows = TF_NewShapeHandle();
  TF_ShapeInferenceContextConcatenateShapes(context, outer, row, rows, status);
  if (TF_GetCode(status) == TF_OK) TF_ShapeInferenceContextSetOutput(context, 0, rows, status);
  for (TF_ShapeHandle* shape : {outer, row, rows}) TF_DeleteShapeHandle(shape);
}

template <int input>
void row_for_each_key(TF_ShapeInferenceContext* context, TF_Status* status) {
  TF_ShapeHandle* keys = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(context, input, keys, status);
  shape_of_rows(context, status, keys);
}

void row_for_each_bag(TF_ShapeInferenceContext* context, TF_Status* status) {
  shape_of_rows(context, status, TF_ShapeInferenceContextVectorFromSize(context, -1));
}

// Saved models hold these names and signatures: they may only gain attributes that have defaults.
const bool are_defined = [] {
  const Specs keys = {"keys: K"}, bags = {"keys: K", "offsets: int64", "weights: weight_count * float"};
  const Specs grads = {"grads: float"}, values = {"values: float"};
  const Specs key_type = {"K: {uint64, int64} = DT_UINT64"};
  const Specs pooled = {"mode: {'sum', 'mean'} = 'sum'", "weight_count: int >= 0"};

  const Specs named =
      key_type + Specs{"store: string = 'default'", "table: string = 'default'", "width: int >= 1 = 128"};
  define<Read>({"RecstoreEmbRead", keys, values, named, row_for_each_key<0>});
  define<Write>({"RecstoreEmbWrite", keys + Specs{"rows: float"}, {}, named});
  define<Update>({"RecstoreEmbUpdate", keys + grads, {}, named});
  define<Pool>({"RecstoreEmbPool", bags, values, named + pooled, row_for_each_bag});
  define<PoolUpdate>({"RecstoreEmbPoolUpdate", bags + grads, {}, named + pooled});

  // Only saved models of format 1 have these. The anchor is never read: the rows' gradient goes to it.
  const Specs handle = {"handle: uint8"}, anchor = {"anchor: float"};
  define<Read>({"RecoreRead", handle + keys + anchor, values, key_type, row_for_each_key<1>});
  define<Update>({"RecoreUpdate", handle + keys + grads, {}, key_type});
  define<Pool>({"RecorePool", handle + bags + anchor, values, key_type + pooled, row_for_each_bag});
  define<PoolUpdate>({"RecorePoolUpdate", handle + bags + grads, {}, key_type + pooled});
  return true;
}();

}  // namespace
}  // namespace recore::tensorflow

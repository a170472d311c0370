// The op that gives the keys of strings.
#include <tensorflow/c/tf_tstring.h>

#include "op.hpp"

namespace recore::tensorflow {
namespace {

struct Hash {
  explicit Hash(const Attributes&) {}

  void operator()(Run& run) const {
    const Tensor& strings = run.input();
    const auto each = strings.values<const TF_TString>();
    const auto keys = run.output<uint64_t>(strings.shape());
    for (size_t at = 0; at < each.size(); ++at) {
      const TF_TString* string = each.data() + at;
      keys.data()[at] = hash({TF_TString_GetDataPointer(string), TF_TString_GetSize(string)});
    }
  }
};

void same_shape(TF_ShapeInferenceContext* context, TF_Status* status) {
  TF_ShapeHandle* shape = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(context, 0, shape, status);
  if (TF_GetCode(status) == TF_OK) TF_ShapeInferenceContextSetOutput(context, 0, shape, status);
  TF_DeleteShapeHandle(shape);
}

const bool is_defined = [] {
  define<Hash>({"RecoreHash", {"strings: string"}, {"keys: int64"}, {}, same_shape, false});
  return true;
}();

}  // namespace
}  // namespace recore::tensorflow

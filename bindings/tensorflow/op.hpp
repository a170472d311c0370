// Defining an op on TensorFlow's C API, which stays the same from one release to the next.
#pragma once

#include <tensorflow/c/kernels.h>
#include <tensorflow/c/ops.h>
#include <tensorflow/c/tf_tensor.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <memory>
#include <recore.hpp>
#include <recore/outputs.hpp>
#include <string>
#include <vector>

namespace recore::tensorflow {

using Shape = std::vector<int64_t>;

inline std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

[[noreturn]] inline void refuse(const std::string& cause) { throw Error(RECORE_INVALID_ARGUMENT, cause); }

// The status of a call into TensorFlow, or of an op.
class Status : public std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)> {
 public:
  Status() : unique_ptr(TF_NewStatus(), TF_DeleteStatus) {}

  void check() const {
    const TF_Code code = TF_GetCode(get());
    if (code == TF_OK) return;
    throw Error(code == TF_RESOURCE_EXHAUSTED ? RECORE_OUT_OF_MEMORY : RECORE_INTERNAL, TF_Message(get()));
  }

  // No exception may cross into TensorFlow, so this keeps it, and says whether there was one.
  template <typename Body>
  bool catches(Body body) const noexcept {
    const auto keep = [&](TF_Code code, const std::exception& cause) {
      TF_SetStatus(get(), code, (std::string("recore: ") + cause.what()).c_str());
      return true;
    };
    try {
      body();
      return false;
    } catch (const Error& cause) {
      return keep(code_of(cause.status()), cause);
    } catch (const std::bad_alloc& cause) {
      return keep(TF_RESOURCE_EXHAUSTED, cause);
    } catch (const std::exception& cause) {
      return keep(TF_INTERNAL, cause);
    }
  }

 private:
  static TF_Code code_of(recore_status status) {
    switch (status) {
      case RECORE_INVALID_ARGUMENT:
      case RECORE_NON_FINITE:
        return TF_INVALID_ARGUMENT;
      case RECORE_NOT_FOUND:
        return TF_NOT_FOUND;
      case RECORE_OUT_OF_MEMORY:
        return TF_RESOURCE_EXHAUSTED;
      case RECORE_DAMAGED:
        return TF_DATA_LOSS;
      case RECORE_READ_ONLY:
      case RECORE_DENIED:
        return TF_PERMISSION_DENIED;
      case RECORE_ALREADY_EXISTS:
      case RECORE_CLOSED:
      case RECORE_FORKED:
      case RECORE_LOCKED:
      case RECORE_NEWER_FORMAT:
        return TF_FAILED_PRECONDITION;
      case RECORE_INTERNAL:
        return TF_INTERNAL;
      default:  // Not TF_ABORTED or TF_UNAVAILABLE, which training loops retry.
        return TF_UNKNOWN;
    }
  }
};

class Tensor : public std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)> {
 public:
  explicit Tensor(TF_Tensor* owned) : unique_ptr(owned, TF_DeleteTensor) {}

  Shape shape() const {
    Shape shape(TF_NumDims(get()));
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = TF_Dim(get(), axis);
    return shape;
  }

  // The op's definition has fixed the type.
  template <typename T>
  Span<T> values() const {
    return {static_cast<T*>(TF_TensorData(get())), size_t(TF_TensorElementCount(get()))};
  }

  template <typename T>
  Span<const T> values(const std::string& what, const Shape& expected) const {
    if (shape() != expected)
      refuse(what + " must have shape " + describe(expected) + "; got " + describe(shape()));
    return values<const T>();
  }

  template <typename T>
  Span<const T> vector(const std::string& what) const {
    if (shape().size() != 1) refuse(what + " must be a vector; got shape " + describe(shape()));
    return values<const T>();
  }

  template <typename T>
  T scalar(const std::string& what) const {
    return *values<T>(what, {}).data();
  }

  std::string bytes() const {
    const auto bytes = values<const char>();
    return {bytes.data(), bytes.data() + bytes.size()};
  }
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* node) : node_(node) {}

  bool has(const char* name) const { return TF_OpKernelConstruction_HasAttr(node_, name, status_.get()); }

  int64_t integer(const char* name) const {
    int64_t value = 0;
    TF_OpKernelConstruction_GetAttrInt64(node_, name, &value, status_.get());
    status_.check();
    return value;
  }

  std::string text(const char* name) const {
    std::string text(size_of(name).bytes, '\0');
    TF_OpKernelConstruction_GetAttrString(node_, name, text.data(), text.size(), status_.get());
    status_.check();
    return text;
  }

  std::vector<int64_t> integers(const char* name) const {
    std::vector<int64_t> values(size_of(name).count);
    TF_OpKernelConstruction_GetAttrInt64List(node_, name, values.data(), values.size(), status_.get());
    status_.check();
    return values;
  }

  std::vector<std::string> texts(const char* name) const {
    const auto [count, bytes] = size_of(name);
    std::vector<char*> starts(count);
    std::vector<size_t> lengths(count);
    std::string storage(std::max(bytes, 0), '\0');
    TF_OpKernelConstruction_GetAttrStringList(node_, name, starts.data(), lengths.data(), count,
                                              storage.data(), storage.size(), status_.get());
    status_.check();
    std::vector<std::string> texts;
    for (int32_t at = 0; at < count; ++at) texts.emplace_back(starts[at], lengths[at]);
    return texts;
  }

 private:
  struct Size {
    int32_t count, bytes;
  };

  Size size_of(const char* name) const {
    Size size{};
    TF_OpKernelConstruction_GetAttrSize(node_, name, &size.count, &size.bytes, status_.get());
    status_.check();
    return size;
  }

  TF_OpKernelConstruction* node_;
  Status status_;
};

// One run of an op. It takes its inputs, and gives its outputs, in the order of the op's definition.
class Run {
 public:
  Run(TF_OpKernelContext* context, const Status& status) : context_(context), status_(status) {}

  const Tensor& input() {
    TF_Tensor* input = nullptr;
    TF_GetInput(context_, inputs_++, &input, status_.get());
    status_.check();
    return hold(input);
  }

  std::vector<const Tensor*> inputs(size_t count) {
    std::vector<const Tensor*> list(count);
    for (const Tensor*& tensor : list) tensor = &input();
    return list;
  }

  template <typename T>
  Span<T> output(const Shape& shape) {
    const TF_DataType type = TF_ExpectedOutputDataType(context_, outputs_);
    size_t bytes = sizeof(T);
    for (const int64_t size : shape) bytes *= size;
    const Tensor& output =
        hold(TF_AllocateOutput(context_, outputs_++, type, shape.data(), shape.size(), bytes, status_.get()));
    status_.check();
    detail::prefer_huge_pages(TF_TensorData(output.get()), bytes);
    return output.values<T>();
  }

  void output(const Tensor& tensor) {
    TF_SetOutput(context_, outputs_++, tensor.get(), status_.get());
    status_.check();
  }

 private:
  const Tensor& hold(TF_Tensor* tensor) { return tensors_.emplace_back(tensor); }

  TF_OpKernelContext* context_;
  const Status& status_;
  int inputs_ = 0, outputs_ = 0;
  std::deque<Tensor> tensors_;
};

using Specs = std::vector<const char*>;
using ShapeFunction = void (*)(TF_ShapeInferenceContext*, TF_Status*);

inline Specs operator+(Specs first, const Specs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Definition {
  std::string name;
  Specs inputs, outputs, attributes;
  ShapeFunction shapes = TF_ShapeInferenceContextSetUnknownShape;
  // Then `tf.function` keeps each one, in program order, and never merges two or folds one into a constant.
  bool is_stateful = true;
};

// A `Kernel` is made from `Attributes`, and called with a `Run`, by many threads at once.
template <typename Kernel>
void define(const Definition& op) {
  const char* name = op.name.c_str();
  TF_OpDefinitionBuilder* builder = TF_NewOpDefinitionBuilder(name);
  for (const char* spec : op.inputs) TF_OpDefinitionBuilderAddInput(builder, spec);
  for (const char* spec : op.outputs) TF_OpDefinitionBuilderAddOutput(builder, spec);
  for (const char* spec : op.attributes) TF_OpDefinitionBuilderAddAttr(builder, spec);
  TF_OpDefinitionBuilderSetIsStateful(builder, op.is_stateful);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, op.shapes);

  const auto create = [](TF_OpKernelConstruction* node) -> void* {
    const Status status;
    Kernel* kernel = nullptr;
    if (status.catches([&] { kernel = new Kernel(Attributes(node)); }))
      TF_OpKernelConstruction_Failure(node, status.get());
    return kernel;
  };
  const auto compute = [](void* kernel, TF_OpKernelContext* context) {
    const Status status;
    Run run(context, status);
    if (status.catches([&] { (*static_cast<Kernel*>(kernel))(run); }))
      TF_OpKernelContext_Failure(context, status.get());
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };

  const Status status;
  TF_RegisterOpDefinition(builder, status.get());
  if (TF_GetCode(status.get()) == TF_OK)
    TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", create, compute, destroy), status.get());
  if (TF_GetCode(status.get()) != TF_OK)
    std::fprintf(stderr, "recore: could not register %s: %s\n", name, TF_Message(status.get()));
}

}  // namespace recore::tensorflow

// Steps that run while Keras prepares its next batch. The store orders later calls after them.
#pragma once

#include <map>
#include <mutex>
#include <recore.hpp>
#include <string>

namespace recore::tensorflow {

// Each thread that fits a model has at most one for each store.
class BackgroundSteps {
 public:
  // It is never destroyed, since TensorFlow's threads may outlive `main`.
  static BackgroundSteps& all() {
    static auto* steps = new BackgroundSteps;
    return *steps;
  }

  void start(const std::string& store, const Call& call) {
    Future step = call.start();
    const std::lock_guard lock(mutex_);
    steps_.emplace(store, std::move(step));
  }

  // Waits for the store's background steps. Each error is thrown once.
  void finish(const std::string& store) {
    const auto take = [&] {
      const std::lock_guard lock(mutex_);
      return steps_.extract(store);
    };
    while (const auto step = take()) step.mapped().wait();
  }

 private:
  std::mutex mutex_;
  std::multimap<std::string, Future> steps_;
};

}  // namespace recore::tensorflow

// Steps that go on while Keras prepares its next batch. A store's later calls wait for them by themselves.
#pragma once

#include <map>
#include <mutex>
#include <recore.hpp>
#include <string>

namespace recore::tensorflow {

// At most one for each store.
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
    steps_.insert_or_assign(store, std::move(step));
  }

  // Throws the error of the store's last one, once.
  void finish(const std::string& store) {
    std::unique_lock lock(mutex_);
    const auto step = steps_.extract(store);
    lock.unlock();
    if (step) step.mapped().wait();
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Future> steps_;
};

}  // namespace recore::tensorflow

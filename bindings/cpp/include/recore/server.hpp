// Serving a shard from this process. recore.h says what each call does, and Store::connect reaches it.

#ifndef RECORE_SERVER_HPP
#define RECORE_SERVER_HPP

#include <recore.hpp>

namespace recore {

// It can only be moved. Its destructor closes it, but can only print a failure.
class Server {
 public:
  // Takes ownership.
  explicit Server(recore_server* handle) : handle_(handle, recore_server_free) {}

  static Server start(std::string_view options = "{}") {
    return Server(
        detail::get<recore_server*>(recore_server_start, detail::c_text(options, "options").c_str()));
  }

  std::string address() const { return detail::get_text(recore_server_address, handle_.get()); }

  void close() const { detail::check(recore_server_close(handle_.get())); }
  void abandon() const { detail::check(recore_server_abandon(handle_.get())); }

 private:
  std::unique_ptr<recore_server, void (*)(recore_server*)> handle_;
};

// Redistributes a store's directories over another number of shards. Returns the new store's head.
inline std::string reshard(std::string_view options) {
  return detail::get_text(recore_reshard, detail::c_text(options, "options").c_str());
}

}  // namespace recore

#endif  // RECORE_SERVER_HPP

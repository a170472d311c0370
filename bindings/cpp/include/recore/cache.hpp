// A cache of hot rows on a GPU. recore.h says which calls run in it.

#ifndef RECORE_CACHE_HPP
#define RECORE_CACHE_HPP

#include <memory>
#include <recore.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace recore {

// Its destructor closes it, but can only print a failure. `close` throws it.
class Cache {
 public:
  Cache(const std::vector<Table>& tables, std::string_view options)
      : handle_(detail::get<recore_cache*>(recore_cache_new, detail::handles(tables).data(), tables.size(),
                                           detail::c_text(options, "options").c_str()),
                recore_cache_free) {}

  std::string stats() const { return detail::get_text(recore_cache_stats, handle_.get()); }
  void close() const { detail::check(recore_cache_close(handle_.get())); }

 private:
  std::unique_ptr<recore_cache, void (*)(recore_cache*)> handle_;
};

}  // namespace recore

#endif  // RECORE_CACHE_HPP

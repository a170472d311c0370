// Scores requests from a follower of the store that the DLRM example trains, in a directory or on servers.
//
//   c++ -std=c++17 -O3 main.cpp $(pkg-config --cflags --libs recore) -o serving
#include <signal.h>

#include <chrono>
#include <cstdio>
#include <exception>
#include <optional>
#include <recore.hpp>
#include <sstream>
#include <stdexcept>
#include <string>

#include "flags.hpp"
#include "latencies.hpp"
#include "requests.hpp"
#include "scorer.hpp"
#include "workers.hpp"

namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::seconds;

// Ctrl-C and SIGTERM, held back until they are asked for. Make it before any thread, which inherits that.
class Interrupts {
 public:
  Interrupts() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Sleeps for a tenth of a second, unless there is one.
  bool arrived() const {
    const timespec pause{0, 100'000'000};
    return sigtimedwait(&signals_, nullptr, &pause) > 0;
  }

 private:
  sigset_t signals_;
};

std::string json_string(const std::string& text) {
  std::string json = "\"";
  for (const char byte : text) {
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", static_cast<unsigned char>(byte));
    const bool is_special = static_cast<unsigned char>(byte) < ' ' || byte == '"' || byte == '\\';
    json += is_special ? escape : std::string(1, byte);
  }
  return json + '"';
}

std::string json_list(const std::string& with_commas) {
  std::string list;
  std::istringstream items(with_commas);
  for (std::string item; std::getline(items, item, ',');)
    list += (list.empty() ? "" : ", ") + json_string(item);
  return '[' + list + ']';
}

// Gives nothing until the trainer has taken a checkpoint, or has made its tables on servers.
std::optional<recore::Store> follow_trained(const Flags& flags) try {
  const auto or_null = [](const std::string& text) { return text.empty() ? "null" : json_string(text); };
  // A directory that has a colon in its name must not pass for an address.
  const std::string directory = (flags.store.rfind('/', 0) == 0 ? "" : "./") + flags.store;
  const std::string source =
      flags.servers.empty() ? json_string(directory) : json_list(flags.servers) + R"(, "timeout": 10)";
  // The workers are the parallelism, so a call takes one thread.
  const auto store =
      recore::Store::follow(R"({"threads": 1, "memory": )" + or_null(flags.memory) + R"(, "dtype": )" +
                            or_null(flags.dtype) + R"(, "source": )" + source + "}");
  if (flags.servers.empty() && store.current_checkpoint() == "null") return std::nullopt;
  if (!flags.servers.empty()) const Scorer finds_every_table(store);
  return store;
} catch (const recore::Error& error) {
  // Servers are unavailable until the trainer has made them a store.
  const recore_status status = error.status();
  if (status != RECORE_DISCONNECTED && status != RECORE_UNAVAILABLE && status != RECORE_NOT_FOUND) throw;
  return std::nullopt;
}

// Gives nothing if it was interrupted.
std::optional<recore::Store> wait_for_trainer(const Flags& flags, const Interrupts& interrupts) {
  const auto deadline = Clock::now() + seconds(flags.wait);
  const bool is_live = !flags.servers.empty();
  const std::string awaited =
      is_live ? "trainer's store at " + flags.servers : "checkpoint in " + flags.store;
  for (bool is_first = true;; is_first = false) {
    if (auto store = follow_trained(flags)) return store;
    if (Clock::now() >= deadline) throw std::runtime_error("there is no " + awaited);
    if (is_first) std::printf("Waiting up to %zu s for a %s\n", flags.wait, awaited.c_str());
    if (interrupts.arrived()) return std::nullopt;
  }
}

// The first number of that name in some JSON.
double number_in(const std::string& json, const std::string& name) {
  const std::string key = '"' + name + "\":";
  return std::stod(json.substr(json.find(key) + key.size()));
}

// What it serves: the follower moves on by itself.
std::string version(const recore::Store& store) {
  const std::string json = store.current_checkpoint();
  return json == "null" ? "live rows"
                        : "checkpoint " + std::to_string(static_cast<long>(number_in(json, "id")));
}

void print_probe(const std::string& rows, Scorer& scorer, const Flags& flags) {
  std::printf("Serving %s: the probe scores %.7g\n", rows.c_str(), scorer.score(probe_request(flags.bag))[0]);
}

void print_rates(const char* title, const Latencies& latencies, std::chrono::duration<double> time,
                 const Flags& flags) {
  const double requests = static_cast<double>(latencies.count()) / time.count();
  const double samples = requests * static_cast<double>(flags.batch);
  std::printf("%s%.0f requests/s  %.0f samples/s  %.1fM keys/s  p50 %.0f us  p99 %.0f us\n", title, requests,
              samples, samples * static_cast<double>(features * flags.bag) / 1e6,
              latencies.percentile(50).count(), latencies.percentile(99).count());
}

std::string failure(const recore::Store& store) {
  const std::string json = store.stats(), key = R"("error":")";
  const std::size_t start = json.find(key);
  if (start == std::string::npos) return "it is catching up";
  return json.substr(start + key.size(), json.find(R"(","lag")", start) - start - key.size());
}

// A source that cannot be read is reported once, and the rows that the follower has stay in service.
void report_lag(const recore::Store& store, bool& is_behind) {
  const double lag = number_in(store.stats(), "lag");
  if (lag > 2 && !is_behind)
    std::fprintf(stderr, "serving: %.0f s behind: %s\n", lag, failure(store).c_str());
  is_behind = lag > 2;
}

void serve(const recore::Store& store, const Flags& flags, const Interrupts& interrupts) {
  const bool is_live = !flags.servers.empty();
  Scorer scorer(store);
  std::string served = version(store);
  print_probe(served, scorer, flags);

  const auto start = Clock::now();
  Workers workers;
  for (std::size_t thread = 0; thread < flags.threads; ++thread) workers.add_thread(scorer, flags);

  Latencies all;
  bool is_behind = false;
  for (auto reported = start; !interrupts.arrived() && Clock::now() - start < seconds(flags.seconds);) {
    if (const std::string rows = version(store); rows != served) print_probe(served = rows, scorer, flags);
    if (const auto now = Clock::now(); now - reported >= seconds(1)) {
      const Latencies recent = workers.take_latencies();
      print_rates("  ", recent, now - reported, flags);
      if (is_live) print_probe(served, scorer, flags);
      report_lag(store, is_behind);
      all.add(recent);
      reported = now;
    }
  }
  all.add(workers.take_latencies());
  print_rates("Overall: ", all, Clock::now() - start, flags);
}

}  // namespace

int main(int count, char** words) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const Flags flags = parse_flags({words + 1, words + count});
  if (flags.help) {
    std::fputs(usage, stdout);
    return 0;
  }
  const Interrupts interrupts;
  if (const auto store = wait_for_trainer(flags, interrupts)) serve(*store, flags, interrupts);
  return 0;
} catch (const UsageError& error) {
  std::fprintf(stderr, "serving: %s; see --help\n", error.what());
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "serving: %s\n", error.what());
  return 1;
}

// The command line.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

inline constexpr const char* usage =
    R"(Scores requests from the tables that the DLRM example trains: from a copy in this process, which
follows the checkpoints in a directory, or the live rows on servers.

usage: serving --store DIR | --servers LIST [FLAG VALUE]...
  --store DIR     the trainer's --store
  --servers LIST  the trainer's servers, as HOST:PORT,HOST:PORT; a token goes in RECORE_TOKEN
  --threads N     scoring threads (one for each core)
  --batch N       samples in a request (64)
  --bag N         ids in each of a sample's 26 features (4)
  --memory SIZE   a budget like 8GiB; other rows are read from disk (none)
  --dtype TYPE    what the copy holds rows as: f32, f16, bf16 or int8 (as the trainer does)
  --wait N        seconds to wait for the trainer's first checkpoint, or for its tables on servers (600)
  --seconds N     seconds to serve for (until Ctrl-C)
)";

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Flags {
  std::string store;
  std::string servers;
  std::size_t threads = std::max(1u, std::thread::hardware_concurrency());
  std::size_t batch = 64;
  std::size_t bag = 4;
  std::string memory;
  std::string dtype;
  std::size_t wait = 600;
  std::size_t seconds = longest;
  bool help = false;

  static constexpr std::size_t longest = 1'000'000'000;
};

inline Flags parse_flags(const std::vector<std::string>& words) {
  Flags flags;
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::size_t equals = words[at].find('=');
    const std::string name = words[at].substr(0, equals);
    const auto text = [&] {
      if (equals != std::string::npos) return words[at].substr(equals + 1);
      if (++at == words.size() || words[at].rfind("--", 0) == 0) throw UsageError(name + " needs a value");
      return words[at];
    };
    const auto number = [&](std::size_t least, std::size_t most) {
      const std::string digits = text();
      std::size_t value = 0;
      const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
      if (error != std::errc() || end != digits.data() + digits.size() || value < least || value > most) {
        throw UsageError(name + " takes a whole number from " + std::to_string(least) + " to " +
                         std::to_string(most) + ", not \"" + digits + '"');
      }
      return value;
    };

    if (name == "--store") {
      flags.store = text();
    } else if (name == "--servers") {
      flags.servers = text();
    } else if (name == "--threads") {
      flags.threads = number(1, 1024);
    } else if (name == "--batch") {
      flags.batch = number(1, 8192);
    } else if (name == "--bag") {
      flags.bag = number(1, 100);
    } else if (name == "--memory") {
      flags.memory = text();
    } else if (name == "--dtype") {
      flags.dtype = text();
    } else if (name == "--wait") {
      flags.wait = number(0, Flags::longest);
    } else if (name == "--seconds") {
      flags.seconds = number(1, Flags::longest);
    } else if (name == "--help" || name == "-h") {
      flags.help = true;
    } else {
      throw UsageError("there is no flag \"" + name + '"');
    }
  }
  if (flags.store.empty() && flags.servers.empty() && !flags.help)
    throw UsageError("--store needs the trainer's directory, or --servers its servers");
  if (!flags.servers.empty() && !flags.store.empty()) throw UsageError("give --store or --servers, not both");
  return flags;
}

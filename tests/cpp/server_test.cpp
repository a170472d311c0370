// Every wrapper of recore/server.hpp, and those that a client of servers needs.
#include <recore/server.hpp>

#include "check.hpp"

namespace {

using recore::Server;
using recore::Store;

const Keys keys{1, 2, 3, -1};
const Floats trained{-1, -2, -3, -4};

Server start(const std::string& path, const std::string& more = R"("log": false)") {
  return Server::start("{" + more + R"(, "token": "t", "path": ")" + path + "\"}");
}

Store connect(const Server& one, const Server& other, const std::string& more = R"("token": "t")") {
  return Store::connect("{" + more + R"(, "servers": [")" + one.address() + R"(", ")" + other.address() +
                        "\"]}");
}

void two_shards_train_and_save() {
  const Server one = start("one"), other = start("other");
  CHECK_THROWS(RECORE_DENIED, "token", connect(one, other, R"("token": "guess")"));
  const Store store = connect(one, other, R"("token": "t", "name": "remote")");
  store.create_table("t", 1, R"({"optimizer": {"kind": "sgd", "lr": 1}})").update(keys, Floats{1, 2, 3, 4});
  CHECK(rows(Store::find("remote").table("t"), keys) == trained);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "is shard 1 of 2", connect(other, one));
  store.checkpoint(R"({"name": "first"})");
  store.table("t").erase(Keys{1, 2, 3});
  one.close();
  other.close();
}

void an_abandoned_shard_has_lost_its_updates() {
  {
    const Server one = start("one"), other = start("other");
    const recore::Table table = connect(one, other).table("t");
    CHECK(table.size() == 1);
    table.clear();
    one.close();
    other.abandon();
  }
  const Server one = start("one"), other = start("other");
  CHECK_THROWS(RECORE_LOST_UPDATES, "shard 1", connect(one, other));
  CHECK(rows(connect(one, other, R"("token": "t", "recover": true)").table("t"), keys) == trained);
}

void a_shard_with_a_log_loses_nothing_and_is_followed() {
  const std::string logged = R"("sync": "always")";
  const auto options = [](const char* field, const Server& server) {
    return R"({"token": "t", ")" + std::string(field) + R"(": [")" + server.address() + "\"]}";
  };
  const Server killed = start("logged", logged);
  Store::connect(options("servers", killed)).create_table("t", 1).write(keys, trained);
  killed.abandon();
  const Server server = start("logged", logged);
  const Store follower = Store::follow(options("source", server));
  CHECK(rows(follower.table("t"), keys) == trained);
  Store::connect(options("servers", server)).table("t").erase(Keys{1});
  CHECK(follower.refresh() && follower.table("t").size() == 3 && has(follower.stats(), R"("lag":)"));
  CHECK_THROWS(RECORE_READ_ONLY, "follower", follower.table("t").clear());
}

void shards_become_an_embedded_store() {
  CHECK(has(recore::list_checkpoints("one"), R"("name":"first")"));
  CHECK(
      has(recore::reshard(R"({"from": ["one", "other"], "to": ["whole"], "checkpoint": "first"})"), "first"));
  CHECK(rows(Store::open(R"({"path": "whole"})").table("t"), keys) == trained);
}

void a_wait_can_be_interrupted() {
  Server moved = Server::start();
  const Server server = std::move(moved);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "server is null", moved.address());
  const recore::Table table =
      Store::connect(R"({"servers": [")" + server.address() + "\"]}").create_table("t", 1);
  server.close();
  recore::set_interrupt([]() noexcept { return true; });
  CHECK_THROWS(RECORE_INTERRUPTED, "shard 0", table.size());
}

}  // namespace

int main() {
  recore::trace_start(R"({"path": "trace.jsonl"})");
  CHECK_THROWS(RECORE_ALREADY_EXISTS, "already", recore::trace_start(R"({"path": "other.jsonl"})"));
  recore::trace_stop();
  two_shards_train_and_save();
  an_abandoned_shard_has_lost_its_updates();
  a_shard_with_a_log_loses_nothing_and_is_followed();
  shards_become_an_embedded_store();
  a_wait_can_be_interrupted();
}

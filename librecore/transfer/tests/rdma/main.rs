//! What is particular to RDMA. Most of it changes the network of `scripts/rxe-guest`, one test at a time.

mod guest;

use std::time::{Duration, Instant};
use std::{fs, thread};

use recore_common::{Error, Status};
use recore_transfer::{Access, Direction, OwnedRegion};
use rustix::net::{AddressFamily, RecvFlags, SocketType, eth, recv, socket};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use guest::{
    LONG, Pages, Pair, Undo, as_another_user, connect, cut_link, endpoint, in_another_namespace, on, run,
    whole,
};

macro_rules! assert_fails {
    ($result:expr, $kind:path, $words:expr) => {
        let result = $result.map(drop);
        assert!(matches!(&result, Err(Error { status: $kind, message }) if message.contains($words)), "{result:?}");
    };
}

#[test]
fn settings_are_checked_before_any_device_is_sought() {
    let wrong = [("port", 0), ("service_level", 16), ("queue_pairs", 0), ("queue_pairs", 65), ("depth", 0)];
    for (name, value) in wrong.into_iter().chain([("ack_timeout", 0), ("ack_timeout", 32), ("retries", 8)]) {
        for transport in ["rdma", "auto"] {
            let options = json!({"transport": transport, "rdma": {name: value}});
            assert_fails!(endpoint(options), Status::InvalidArgument, name);
        }
    }
}

#[test]
fn the_first_missing_piece_on_this_machine_is_named() {
    let result = endpoint(on("absent", json!({})));
    let is_loaded = fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs.so");
    let words = match (is_loaded, fs::exists("/sys/class/infiniband").unwrap()) {
        (false, _) => "libibverbs, which is missing",
        (true, false) => "the kernel's RDMA driver is missing",
        (true, true) => "RDMA device",
    };
    assert_fails!(result, Status::Unavailable, words);
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn a_missing_device_port_or_gid_is_named() {
    assert_fails!(
        endpoint(on("mlx5_0", json!({}))),
        Status::Unavailable,
        "no RDMA device \"mlx5_0\", only rxe"
    );
    assert_fails!(
        endpoint(on("rxe0", json!({"port": 2}))),
        Status::Unavailable,
        "rxe0 port 2 does not exist"
    );
    assert_fails!(endpoint(on("rxe0", json!({"gid_index": 9}))), Status::Unavailable, "no GID at index 9");
    assert_fails!(endpoint(on("rxe0", json!({"pkey_index": 999}))), Status::Unavailable, "pkey_index 999");
    let networks = connect(on("rxe0", json!({"gid_index": 0})), on("rxe1", json!({})));
    assert_fails!(networks, Status::Unavailable, "set device or gid_index");

    let _spare = Undo::after("ip link add net2 type veth peer name net3", "ip link delete net2");
    let _device = Undo::after("rdma link add rxe2 type rxe netdev net2", "rdma link delete rxe2");
    assert_fails!(
        endpoint(on("rxe2", json!({}))),
        Status::Unavailable,
        "no active port to use: rxe2 port 1 is down"
    );
    assert_eq!(endpoint(json!({})).unwrap().info()["rdma"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn connections_keep_to_one_rail_and_take_the_rails_in_turn() {
    let [server, client] = [(); 2].map(|()| endpoint(json!({"transport": "rdma"})).unwrap());
    let mut devices = [(); 2].map(|()| {
        let pair = Pair::new(server.clone(), client.clone()).unwrap();
        pair.assert_moves_bytes(5000, 1);
        let info = &pair.near.info()["rdma"];
        assert_eq!((&info["peer_device"], &info["network"]), (&info["device"], &json!("roce_v2_ipv4")));
        info["device"].as_str().unwrap().to_owned()
    });
    devices.sort();
    assert_eq!(devices, ["rxe0", "rxe1"]);
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn an_address_of_another_network_namespace_is_not_taken() {
    let gid = || endpoint(on("rxe0", json!({}))).unwrap().info()["rdma"][0]["network"].clone();
    assert_eq!(gid(), "roce_v2_ipv4");
    assert_eq!(in_another_namespace(gid), "roce_v2_link_local");
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn a_mapping_of_a_file_is_read_and_a_write_to_it_fails_only_that_transfer() {
    let (pair, file) = (connect(on("rxe0", json!({})), on("rxe1", json!({}))).unwrap(), Pages::of_file(7));
    let (copy, remote) = (Pages::of_memory(0), Pages::of_memory(0));
    let transfer = |way, local: &OwnedRegion, remote: &OwnedRegion| {
        pair.near.start_transfer(way, local, remote.descriptor(), whole(Pages::LEN as u64))?.wait(LONG)
    };
    let (own, others) =
        (copy.register(&pair.client, Access::Local), remote.register(&pair.server, Access::Write));
    transfer(Direction::Read, &own, &file.register(&pair.server, Access::Read)).unwrap();
    let mapped = file.register(&pair.client, Access::Local);
    transfer(Direction::Write, &mapped, &others).unwrap();
    assert_eq!([copy.last(), remote.last()], [7, 7]);

    let words = "a mapping of a file on a disk";
    assert_fails!(transfer(Direction::Read, &mapped, &others), Status::Unavailable, words);
    let writable = file.register(&pair.server, Access::Write);
    assert_fails!(transfer(Direction::Write, &own, &writable), Status::Unavailable, words);
    pair.assert_moves_bytes(5000, 1);
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
#[allow(unsafe_code)]
fn device_memory_without_a_dma_buf_is_registered_by_its_address() {
    let (pair, pages) = (connect(on("rxe0", json!({})), on("rxe1", json!({}))).unwrap(), Pages::of_memory(0));
    let source = Pages::of_memory(7);
    let remote = source.register(&pair.server, Access::Read);
    let read_to = |address| {
        // SAFETY: the pages outlive the region, and nothing is ever mapped at the other address.
        let local = unsafe {
            pair.client.regions().register_device(address, Pages::LEN, Access::Local, || Ok(None))
        }?;
        pair.near
            .start_transfer(Direction::Read, &local, remote.descriptor(), whole(Pages::LEN as u64))?
            .wait(LONG)
    };
    // The kernel pins host memory as a peer memory module pins a GPU's.
    read_to(pages.address()).unwrap();
    assert_eq!(pages.last(), 7);
    assert_fails!(read_to(4096), Status::Unavailable, "load nvidia-peermem");
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn queues_of_any_depth_carry_more_than_they_hold() {
    // Soft-RoCE has room for 32,767 completions, of which messages take 48.
    for (wanted, depth) in [(1, 1), (5, 5), (u32::MAX, (32_767 - 48) / 3)] {
        let settings = json!({"depth": wanted, "queue_pairs": 8});
        let pair = connect(on("rxe0", json!({"queue_pairs": 3})), on("rxe1", settings)).unwrap();
        let info = &pair.near.info()["rdma"];
        assert_eq!((&info["depth"], &info["queue_pairs"]), (&json!(depth), &json!(3)));
        pair.assert_moves_bytes(300_000, 200);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn the_traffic_class_is_in_the_packets() {
    guest::assert_inside();
    let tap = socket(AddressFamily::PACKET, SocketType::DGRAM, Some(eth::IP)).unwrap();
    let settings = json!({"traffic_class": 104, "service_level": 3});
    let _pair = connect(on("rxe0", settings.clone()), on("rxe1", settings)).unwrap();
    let mut classes = Vec::new();
    let mut headers = [0; 24];
    while recv(&tap, &mut headers, RecvFlags::DONTWAIT).is_ok() {
        let is_roce = headers[9] == libc::IPPROTO_UDP as u8 && headers[22..] == 4791u16.to_be_bytes();
        classes.extend(is_roce.then_some(headers[1]));
    }
    classes.dedup();
    assert_eq!(classes, [104]);
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn a_cut_link_ends_transfers_when_the_retries_or_the_time_run_out() {
    for (ack_timeout, seconds) in [(15, LONG.as_secs()), (31, 4)] {
        let mut options = on("rxe1", json!({"ack_timeout": ack_timeout}));
        options["timeout"] = seconds.into();
        // The timeout covers the handshake too, which a busy machine may not end in time.
        let pair = (0..10).find_map(|_| connect(on("rxe0", json!({})), options.clone()).ok()).unwrap();
        let local = pair.client.regions().allocate(4 << 20, Access::Local).unwrap();
        let remote = pair.server.regions().allocate(4 << 20, Access::Write).unwrap();

        let (_cut, start) = (cut_link(), Instant::now());
        let start_transfer = |way| pair.near.start_transfer(way, &local, remote.descriptor(), whole(4 << 20));
        for transfer in [Direction::Read, Direction::Write].map(start_transfer) {
            let result = transfer.and_then(|future| future.wait(LONG));
            if ack_timeout == 15 {
                assert_fails!(result, Status::Disconnected, "the peer's adapter does not answer");
            } else {
                assert_fails!(result, Status::Deadline, "took over 4s");
            }
        }
        assert!(start.elapsed() < Duration::from_secs(30));
        assert_fails!(pair.far.receive(LONG), Status::Disconnected, "");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn auto_takes_rdma_only_if_it_carries_data() {
    let auto = |ack_timeout: u8| {
        let options = |device| json!({"token": "a token for two users", "rdma": {"device": device, "ack_timeout": ack_timeout}});
        let server = endpoint(options("rxe0")).unwrap();
        let listener = server.listen(":0").unwrap();
        // Two users share no memory.
        as_another_user(|| endpoint(options("rxe1"))?.connect(&listener.address().to_string()))
            .unwrap()
            .info()
    };
    assert_eq!(auto(18)["transport"], "rdma");

    let _cut = cut_link();
    let info = auto(10);
    assert_eq!(info["transport"], "tcp");
    let reason = "rxe1 (192.0.2.2) does not reach rxe0 (192.0.2.1)";
    assert!(info["passed_over"]["rdma"].as_str().unwrap().contains(reason), "{info}");
    let explicit = |device| on(device, json!({"ack_timeout": 10}));
    assert_fails!(connect(explicit("rxe0"), explicit("rxe1")), Status::Unavailable, reason);
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn too_low_a_memlock_limit_is_named_and_fails_only_that_transfer() {
    let pair = connect(on("rxe0", json!({})), on("rxe1", json!({}))).unwrap();
    let local = pair.client.regions().allocate(8 << 20, Access::Local).unwrap();
    let remote = pair.server.regions().allocate(1, Access::Read).unwrap();
    let read =
        || pair.near.start_transfer(Direction::Read, &local, remote.descriptor(), whole(1))?.wait(LONG);

    let usual = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(4 << 20), ..usual }).unwrap();
    let result = as_another_user(read);
    setrlimit(Resource::Memlock, usual).unwrap();
    assert_fails!(result, Status::OutOfMemory, "may lock only 4096 KiB, so raise memlock");
    read().unwrap();
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn closing_during_a_transfer_leaves_nothing_in_the_kernel() {
    let held = || (run("rdma resource"), fs::read_dir("/proc/self/fd").unwrap().count());
    let before = held();
    let pair = connect(on("rxe0", json!({})), on("rxe1", json!({"completion": "poll"}))).unwrap();
    let local = pair.client.regions().allocate(4 << 20, Access::Local).unwrap();
    let remote = pair.server.regions().allocate(4 << 20, Access::Read).unwrap();
    let cut = cut_link();
    let reading = pair.near.start_transfer(Direction::Read, &local, remote.descriptor(), whole(4 << 20));
    assert_ne!(held(), before);
    drop((pair, cut));
    assert_fails!(reading.unwrap().wait(Duration::ZERO), Status::Closed, "is closed");
    drop((local, remote));

    // A handshake's thread ends by itself.
    let deadline = Instant::now() + Duration::from_secs(30);
    while held() != before {
        assert!(Instant::now() < deadline, "{:?} was {before:?}", held());
        thread::sleep(Duration::from_millis(50));
    }
}

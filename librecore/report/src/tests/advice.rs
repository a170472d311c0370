use serde_json::{Value, json};

use super::Lines;

const NONE: [&str; 0] = [];

fn titles(lines: &Lines) -> Vec<String> {
    lines.run().advice.into_iter().map(|advice| advice.title).collect()
}

/// 200 calls. `request` gives the keys, the time, and the server's time or zero, for a call and a shard.
fn sharded(shards: u32, request: impl Fn(u32, u32) -> (u64, f64, f64)) -> Lines {
    let mut lines = Lines::default();
    for call in 0..200 {
        let root = lines.call("read", &["t"], 1000, 5000.0, 1);
        for shard in 0..shards {
            let (keys, time, served) = request(call, shard);
            let sent = lines.span(&root, "transport tcp", time, json!({"shard": shard, "keys": keys}));
            if served > 0.0 {
                lines.span(&sent, "server read", served, json!({}));
            }
        }
    }
    lines
}

#[test]
fn a_slow_shard_is_told_from_a_slow_network() {
    for (served, words) in [(0.0, "with RECORE_TRACE"), (1950.0, "its processors"), (50.0, "network to it")] {
        let lines =
            sharded(2, |_, shard| if shard == 1 { (500, 2000.0, served) } else { (500, 100.0, 50.0) });
        assert_eq!(titles(&lines), ["Shard 1 is slow"]);
        assert!(lines.run().advice[0].remedy.contains(words), "{words}");
    }
}

#[test]
fn each_of_several_slow_shards_is_named_even_if_it_is_slow_only_at_times() {
    let is_slow = |call, shard| shard == 2 || shard == 5 && call < 60;
    let lines = sharded(8, |call, shard| (500, if is_slow(call, shard) { 3000.0 } else { 100.0 }, 0.0));
    assert_eq!(titles(&lines), ["Shard 2 is slow", "Shard 5 is slow"]);
}

#[test]
fn servers_alone_show_a_slow_shard() {
    let mut lines = Lines::default();
    for shard in (0..2).cycle().take(40) {
        let fields = json!({"shard": shard, "address": format!("h:{shard}"), "keys": 500});
        lines.span(&Value::Null, "server read", [900.0, 100.0][shard], fields);
    }
    assert_eq!(titles(&lines), ["Shard 0 (h:0) is slow"]);
}

#[test]
fn noise_is_no_slow_shard() {
    let noises: [fn(u32, u32) -> f64; 4] = [
        |_, shard| 20.0 + 100.0 * f64::from(shard),
        |_, shard| 2000.0 + 1000.0 * f64::from(shard),
        |call, shard| if shard == 1 && call % 15 == 0 { 50_000.0 } else { 100.0 },
        |call, shard| if call % 3 == shard { 4000.0 } else { 100.0 },
    ];
    for noise in noises {
        assert_eq!(titles(&sharded(2, |call, shard| (500, noise(call, shard), 0.0))), NONE);
    }
    assert_eq!(titles(&sharded(1, |_, _| (500, 4000.0, 0.0))), NONE);
}

#[test]
fn a_hot_shard_is_named() {
    let with = |keys: u64| titles(&sharded(3, |_, shard| (if shard == 0 { keys } else { 300 }, 100.0, 0.0)));
    assert_eq!(with(600), ["Shard 0 is hot"]);
    assert_eq!(with(380), NONE);
    assert_eq!(titles(&sharded(2, |_, shard| (500 * u64::from(shard), 100.0, 0.0))), NONE);
}

#[test]
fn small_batches_matter_only_if_they_take_the_time() {
    let mut lines = Lines::default();
    lines.call("read", &["t"], 4, 1.0, 5000);
    assert_eq!(titles(&lines), ["Batches are too small"]);
    lines.call("read", &["u"], 4000, 500.0, 100);
    assert_eq!(titles(&lines), NONE);
}

#[test]
fn warming_up_is_no_low_hit_rate() {
    let with = |misses: fn(u64) -> u64| {
        let mut lines = Lines::default();
        for tick in 0..20 {
            let counts = json!({"hits": tick * 1000 - misses(tick), "misses": misses(tick)});
            lines.memory(tick as f64 / 4.0, "s", 10, 10, counts);
        }
        titles(&lines)
    };
    assert_eq!(with(|tick| tick * 400), ["The hit rate is low"]);
    assert_eq!(with(|tick| tick.min(8) * 1000), NONE);
}

#[test]
fn huge_pages_matter_only_to_those_who_hold_large_tables() {
    let with = |mode: &str, bytes: u64, work: &str| {
        let mut lines = Lines::default();
        lines.process(json!({"huge_pages": mode}));
        lines.memory(0.0, "s", bytes, 0, json!({}));
        let root = lines.call("read", &["t"], 500, 10.0, 1);
        lines.span(&root, work, 5.0, json!({}));
        titles(&lines)
    };
    assert_eq!(with("never", 1 << 30, "index locate"), ["Huge pages are off"]);
    assert_eq!(with("madvise", 1 << 30, "index locate"), NONE);
    assert_eq!(with("never", 1 << 20, "index locate"), NONE);
    assert_eq!(with("never", 1 << 30, "client exchange"), NONE);
}

#[test]
fn only_repeated_checkpoints_are_blamed() {
    let mut lines = Lines::default();
    lines.call("checkpoint", &[], 0, 1e6, 1);
    assert_eq!(titles(&lines), NONE);
    (0..2).for_each(|_| _ = lines.call("checkpoint", &[], 0, 1e6, 1));
    assert_eq!(titles(&lines), ["Checkpoints take much of the time"]);
}

#[test]
fn a_failure_is_quoted() {
    let mut lines = Lines::default();
    lines.call("read", &["t"], 500, 10.0, 9);
    lines.span(&Value::Null, "binding write", 1.0, json!({"error": "the disk is full"}));
    let advice = &lines.run().advice[0];
    assert_eq!(advice.evidence, "1 of 10 did, most often write.");
    assert!(advice.remedy.ends_with("the disk is full"));
}

#[test]
fn one_long_wait_for_one_shard_is_a_stall() {
    let with = |times: [f64; 3]| {
        titles(&sharded(3, |call, shard| (500, if call == 77 { times[shard as usize] } else { 100.0 }, 0.0)))
    };
    assert_eq!(with([100.0, 1e6, 10_000.0]), ["Shard 1 stalled"]);
    // Then it is the client that stopped.
    assert_eq!(with([1e6, 1e6, 1.1e6]), NONE);
    assert_eq!(with([100.0, 150e3, 100.0]), NONE);
}

use serde_json::{Value, json};

use super::{Lines, read};
use crate::calls::MAX_GROUPS;
use crate::chrome::write_chrome;
use crate::comparison::compare;
use crate::flame::FlameNode;

fn outline(frames: &[FlameNode]) -> String {
    let show = |frame: &FlameNode| format!("{} {}[{}]", frame.name, frame.time, outline(&frame.children));
    frames.iter().map(show).collect::<Vec<_>>().join(" ")
}

#[test]
fn counts_and_percentiles_go_by_weight() {
    let mut lines = Lines::default();
    lines.call("read", &["t"], 10, 5.0, 98);
    lines.call("read", &["t"], 110, 700.0, 1);
    lines.call("read", &["t"], 110, 900.0, 1);
    let group = &lines.run().groups[0];
    assert_eq!((group.calls, group.keys, group.time), (100.0, 1200.0, 2090.0));
    assert_eq!((group.p50, group.p99), (5.0, 700.0));
    assert!((group.tables[0].rows - 12.0).abs() < 1e-9);
}

#[test]
fn latency_follows_the_run() {
    let mut lines = Lines::default();
    (0..600).for_each(|call| _ = lines.call("read", &["t"], 1, if call < 500 { 10.0 } else { 50.0 }, 1));
    let points = &lines.run().operations[0].latency;
    assert!(points.iter().all(|[time, p50, _]| *p50 == if *time < 5000.0 { 10.0 } else { 50.0 }));
    assert_eq!(points.len(), 60);
}

#[test]
fn rare_sets_of_tables_share_a_group() {
    let mut lines = Lines::default();
    lines.call("read", &["a", "b"], 1, 9000.0, 1);
    lines.call("read", &["b", "a", "a"], 1, 9000.0, 1);
    (0..1000).for_each(|table| _ = lines.call("read", &[&table.to_string()], 1, 1.0, 1));
    let groups = lines.run().groups;
    assert_eq!((groups[0].calls, groups.len()), (2.0, MAX_GROUPS + 1));
    assert_eq!(groups.iter().map(|group| group.calls).sum::<f64>(), 1002.0);
}

#[test]
fn the_flame_joins_processes_and_keeps_background_work_apart() {
    let mut lines = Lines::default();
    for _ in 0..2 {
        let root = lines.call("read", &["t"], 1, 10.0, 5);
        let sent = lines.span(&root, "transport tcp", 8.0, json!({"shard": 1}));
        lines.span(&sent, "server read", 3.0, json!({"process": "00000000000000bb"}));
    }
    lines.span(&Value::Null, "ssd evict", 7.0, json!({}));
    let run = lines.run();
    assert_eq!(outline(&run.groups[0].flame), "read 100[tcp 80[read 30[]]]");
    assert_eq!(outline(&run.background), "evict 7[]");
    let load = run.groups[0].shards[0];
    assert_eq!((load.shard.number, load.requests, load.time, load.served), (1, 10.0, 80.0, 30.0));
}

#[test]
fn a_started_call_includes_its_queued_work() {
    let mut lines = Lines::default();
    let root = lines.call("update", &["t"], 1, 10.0, 1);
    lines.span(&root, "client queue", 100.0, json!({"start": 500.0}));
    assert_eq!(outline(&lines.run().groups[0].flame), "update 110[queue 100[]]");
}

#[test]
fn requests_count_only_when_no_program_was_traced() {
    let mut lines = Lines::default();
    lines.span(&Value::Null, "server read", 10.0, json!({"shard": 0, "keys": 7}));
    lines.span(
        &Value::Null,
        "server read",
        10.0,
        json!({"shard": 0, "keys": 7, "parent": "ffffffffffffffff"}),
    );
    assert_eq!((lines.run().groups[0].calls, lines.run().groups[0].shards[0].keys), (2.0, 14.0));
    lines.call("pool", &["t"], 1, 1.0, 1);
    assert_eq!(Vec::from_iter(lines.run().groups.iter().map(|it| it.title())), ["pool of \"t\""]);
}

#[test]
fn hot_keys_are_scaled_up_and_keep_every_bit() {
    let mut lines = Lines::default();
    for call in 0..4 {
        lines.call("read", &["t"], 100, 1.0, 10);
        lines.lines[call]["tables"][0]["sample"] = json!([u64::MAX, call]);
    }
    let expected = json!([{"table": "t", "key": "18446744073709551615", "uses": 2000.0, "share": 0.5}]);
    assert_eq!(json!(lines.run().keys), expected);
}

#[test]
fn a_shard_counts_once_however_many_report_it() {
    let mut lines = Lines::default();
    for tick in 0..3 {
        let (time, counts) =
            (tick as f64 / 4.0, json!({"shard": 0, "hits": 1000 + 90 * tick, "misses": 10 * tick}));
        lines.memory(time, "a", 100 + tick, 5, counts.clone());
        lines.memory(time, "a", 100 + tick, 5, counts);
        lines.lines.last_mut().unwrap()["process"] = "00000000000000bb".into();
        lines.memory(time, "b", 20, 0, json!({}));
    }
    let memory = json!(lines.run().memory);
    assert_eq!(memory["tables"]["t"], json!({"memory": [120.0, 121.0, 122.0], "ssd": [5.0, 5.0, 5.0]}));
    assert_eq!([&memory["hits"], &memory["misses"]], [&json!([0.0, 90.0, 90.0]), &json!([0.0, 10.0, 10.0])]);
}

#[test]
fn stores_that_share_only_a_name_count_apart() {
    let mut lines = Lines::default();
    lines.memory(0.0, "default", 5, 0, json!({"process": "00000000000000bb"}));
    for (tick, hits) in [0, 100, 30, 40].into_iter().enumerate() {
        lines.memory(tick as f64 / 4.0, "default", 7, 0, json!({"hits": hits}));
    }
    let memory = json!(lines.run().memory);
    assert_eq!(memory["tables"]["t"]["memory"][0], 12.0);
    assert_eq!(memory["hits"], json!([0.0, 100.0, 30.0, 10.0]));
}

#[test]
fn a_long_run_keeps_its_peak_and_forgets_closed_stores() {
    let mut lines = Lines::default();
    (0..4000).for_each(|tick| {
        lines.memory(tick as f64 / 4.0, "a", if tick == 1234 { 99 } else { 7 }, 0, json!({}))
    });
    lines.memory(0.0, "closed", 3, 0, json!({}));
    let bytes = lines.run().memory.tables.into_values().next().unwrap().memory;
    assert_eq!((bytes.len(), bytes[0], bytes[1], bytes[31], bytes[100]), (101, 10.0, 7.0, 99.0, 7.0));
}

#[test]
fn a_step_runs_from_lookups_through_the_model_to_updates() {
    let mut lines = Lines::default();
    lines.call("prefetch", &["a"], 1, 1.0, 2);
    lines.call("pool", &["a"], 1, 20.0, 2);
    lines.call("read", &["b"], 1, 10.0, 2);
    assert!(lines.run().step.is_none());
    lines.now += 1000.0;
    lines.call("accumulate", &["a"], 1, 5.0, 2);
    lines.call("step", &["a"], 1, 40.0, 2);
    lines.call("update", &["b"], 1, 30.0, 2);
    let run = lines.run();
    let step = run.step.unwrap();
    let name = |at: usize| step.nodes[at].group.map_or("model", |group| run.groups[group].operation.as_str());
    let edges = step.edges.iter().map(|edge| edge.map(name).join(">")).collect::<Vec<_>>().join(" ");
    assert_eq!(edges, "prefetch>pool pool>model read>model model>accumulate accumulate>step model>update");
    assert_eq!((step.count, step.nodes[0].time), (2.0, (1106.0 - 2.0 * 106.0) / 2.0));
}

#[test]
fn exported_spans_nest_in_spite_of_rounding() {
    let mut lines = Lines::default();
    let root = lines.call("read", &["t"], 1, 10.0, 1);
    lines.span(&root, "index locate", 4.25, json!({"start": 1.0}));
    lines.span(&root, "index gather", 5.25, json!({"start": 5.0}));
    lines.call("read", &["t"], 1, 10.0, 1);
    let mut file = Vec::new();
    write_chrome(&read(lines.text()).unwrap(), &mut file).unwrap();
    let file: Value = serde_json::from_slice(&file).unwrap();
    let slices = file["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let times = Vec::from_iter(slices.map(|event| [&event["ts"], &event["dur"]]));
    assert_eq!(json!(times), json!([[0.0, 10.0], [1.0, 4.25], [5.25, 4.75], [10.0, 10.0]]));
}

#[test]
fn the_roots_weight_holds_for_its_whole_trace() {
    let mut lines = Lines::default();
    let root = lines.call("read", &["t"], 500, 5000.0, 1);
    lines.span(&root, "transport tcp", 4000.0, json!({"shard": 0, "weight": 64}));
    assert_eq!(lines.run().groups[0].shards[0].requests, 1.0);
}

#[test]
fn a_comparison_has_only_the_changes_that_are_more_than_noise() {
    let run = |read: f64, write: f64| {
        let mut lines = Lines::default();
        for call in 0..40 {
            lines.call("read", &["t"], 500, read + f64::from(call % 5), 3);
            lines.call("write", &["t"], 500, if call == 0 { write } else { 100.0 }, 3);
        }
        lines.run()
    };
    let changes = compare(&run(98.0, 100.0), &run(198.0, 5000.0));
    assert_eq!(
        Vec::from_iter(changes.iter().map(ToString::to_string)),
        [r#"Each read of "t" takes 100 µs in A, and 200 µs in B."#]
    );
    assert!(compare(&run(98.0, 100.0), &run(103.0, 100.0)).is_empty());
}

#[test]
fn calls_that_were_kept_only_for_being_slow_do_not_dilute_the_sampled_ones_parts() {
    let mut lines = Lines::default();
    for call in 0..4 {
        let root = lines.span(&Value::Null, "binding read", 5000.0, json!({"unsampled": call > 0}));
        let sent = lines.span(&root, "transport tcp", 4000.0, json!({"shard": 0}));
        if call == 0 {
            lines.span(&sent, "server read", 3000.0, json!({}));
        }
    }
    let group = &lines.run().groups[0];
    assert_eq!((group.shards[0].time, group.shards[0].served), (16_000.0, 12_000.0));
    let parts = Vec::from_iter(
        group.flame[0].children.iter().map(|it| (it.name.as_str(), it.time, it.children.len())),
    );
    assert_eq!(parts, [("tcp", 4000.0, 1), ("slow, not sampled", 15_000.0, 1)]);
}

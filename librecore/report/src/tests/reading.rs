use serde_json::{Value, json};

use super::{Lines, read};
use crate::chrome::write_chrome;
use crate::page::page;
use crate::run::Run;

fn sample() -> Lines {
    let mut lines = Lines::default();
    lines.process(json!({}));
    let root = lines.call("update", &["tablé"], 5, 100.0, 3);
    let sent = lines.span(&root, "transport tcp", 90.0, json!({"shard": 0, "address": "a", "keys": 5}));
    lines.span(&sent, "server update", 50.0, json!({"bytes": 9}));
    lines.memory(0.0, "s", 10, 1, json!({"hits": 1, "misses": 1, "budget": 5}));
    lines.memory(1.0, "s", 20, 2, json!({"hits": 5, "misses": 2, "disk_bytes": 7}));
    lines.add(json!({"kind": "usage", "time": 0, "resident": 9, "huge": 0, "dropped": 0}), json!({}));
    lines
}

fn summary(text: &str) -> Value {
    json!(Run::of(&read(text).unwrap()))
}

#[test]
fn the_form_of_a_file_makes_no_difference() {
    let clean = sample().text();
    let unknown = r#"{"kind": "later", "process": "00000000000000aa", "tables": 1}"#;
    for text in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\n\n  \n"),
        clean.trim_end().into(),
        clean.lines().rev().collect::<Vec<_>>().join("\n"),
        clean.repeat(2),
        format!("{unknown}\n{clean}"),
        clean.replace("\"thread\"", "\"later\":[],\"error\":null,\"thread\""),
    ] {
        assert_eq!(summary(&text), summary(&clean), "{text}");
    }
}

#[test]
fn a_cut_anywhere_loses_only_its_line() {
    let text = sample().text();
    for cut in text.find('\n').unwrap() + 1..text.len() {
        let trace = read(&text.as_bytes()[..cut]).unwrap();
        let whole = text.match_indices('\n').filter(|(end, _)| *end <= cut).count();
        assert_eq!(1 + trace.spans.len() + trace.memory.len() + trace.usage.len(), whole);
        let is_between_lines = text.as_bytes()[cut - 1..=cut].contains(&b'\n');
        assert_eq!(Run::of(&trace).notes.is_empty(), is_between_lines);
    }
}

#[test]
fn other_files_are_refused() {
    let refusal = |bytes: &[u8]| read(bytes).err().unwrap().to_string();
    assert_eq!(refusal(b"\n"), "it is empty");
    for bytes in [&b"a,b\n1,2\n"[..], b"\x1f\x8b\x08\0", br#"{"kind": "span"}"#, br#"{"traceEvents": []}"#] {
        assert!(refusal(bytes).starts_with("it is not a trace"));
    }
    let later = sample().text().replace("\"version\":1", "\"version\":2");
    assert!(refusal(later.as_bytes()).contains("version 2"));
}

#[test]
fn no_value_of_any_field_spoils_the_figures() {
    let values = json!([null, 0, -1, 0.5, 9e17, 1e300, u32::MAX, u64::MAX, "", "0000000000000002", [], {}]);
    for (at, line) in sample().lines.iter().enumerate() {
        for field in line.as_object().unwrap().keys().filter(|field| *field != "version") {
            for value in values.as_array().unwrap() {
                let mut lines = sample();
                lines.lines[at][field] = value.clone();
                let trace = read(lines.text()).unwrap();
                let run = Run::of(&trace);
                assert!(
                    run.groups.iter().map(|group| group.time).sum::<f64>().is_finite()
                        && (0.0..=1.0).contains(&run.busy),
                    "{field}: {value}"
                );
                let mut events = Vec::new();
                write_chrome(&trace, &mut events).unwrap();
                assert!(serde_json::from_slice::<Value>(&events).unwrap()["traceEvents"].is_array());
            }
        }
    }
}

#[test]
fn a_chain_of_any_length_is_cut_off() {
    let mut lines = Lines::default();
    let root = lines.call("read", &["t"], 1, 10.0, 1);
    (0..5000).fold(root, |parent, _| lines.span(&parent, "client route", 1.0, json!({})));
    assert_eq!(page(&[lines.run()]).matches(r#""name":"route""#).count(), 24);
}

#[test]
fn dropped_calls_are_noted() {
    let mut lines = sample();
    for dropped in [3, 7] {
        lines.add(
            json!({"kind": "usage", "time": dropped, "resident": 9, "huge": 0}),
            json!({"dropped": dropped}),
        );
    }
    assert!(lines.run().notes[0].contains("no room for: 7."));
}

//! Small changes to a valid frame.

use fastrand::Rng;
use recore_transfer::MAX_FRAME_BYTES;
use serde_json::{Value, json};

use crate::frames::HEADER_BYTES;

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Small, or next to a power of two.
pub fn edge(rng: &mut Rng) -> u64 {
    let power = pick(rng, &[0, 0, 1, 2, 3, 8, 10, 16, 20, 24, 31, 32, 40, 63, 64]);
    ((1u128 << power) + 1 - rng.u128(0..3)) as u64
}

pub fn mutate(rng: &mut Rng, mut frame: Vec<u8>) -> Vec<u8> {
    let json = serde_json::from_slice::<Value>(&frame[HEADER_BYTES..]);
    // Most changes to its text would only try the parser.
    if let Some(mut value) = json.ok().filter(|_| rng.u8(..4) > 0) {
        (0..rng.u8(1..3)).for_each(|_| mutate_json(rng, &mut value));
        frame.splice(HEADER_BYTES.., value.to_string().into_bytes());
    } else {
        (0..rng.u8(1..3)).for_each(|_| mutate_bytes(rng, &mut frame));
    }
    frame.truncate(MAX_FRAME_BYTES);
    frame
}

fn mutate_bytes(rng: &mut Rng, frame: &mut Vec<u8>) {
    // The counts are near the front.
    let end = if rng.bool() { frame.len().min(64) } else { frame.len() };
    let at = rng.usize(..end);
    match rng.u8(..16) {
        0..3 => frame[at] ^= 1 << rng.u8(..8),
        3..9 => {
            let size = pick(rng, &[1, 2, 4, 4, 8]);
            let field = frame[at - at % size..].iter_mut().take(size);
            field.zip(edge(rng).to_le_bytes()).for_each(|(byte, new)| *byte = new);
        }
        9..11 => frame.truncate(at + 1),
        11 => frame.extend((0..rng.u8(1..80)).map(|_| rng.u8(..))),
        12 => {
            _ = frame
                .splice(at..at, pick(rng, &["[", "{\"\":", "9", "\\ud800", "e999"]).repeat(200).into_bytes())
        }
        13 if frame.len() > HEADER_BYTES => {
            let times = pick(rng, &[1, 2, MAX_FRAME_BYTES / frame.len()]);
            frame.extend(frame[HEADER_BYTES..].repeat(times));
        }
        _ => frame.iter_mut().skip(2).take(1).for_each(|kind| *kind = rng.u8(..15)),
    }
}

fn mutate_json(rng: &mut Rng, value: &mut Value) {
    let goes_deeper = rng.u8(..8) > 0;
    match value {
        Value::Array(items) if !items.is_empty() => {
            let at = rng.usize(..items.len());
            match rng.u8(..3) {
                _ if goes_deeper => mutate_json(rng, &mut items[at]),
                0 => _ = items.remove(at),
                1 => items.extend(vec![items[at].clone(); pick(rng, &[1, 2000])]),
                _ => items.reverse(),
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            let name = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            match rng.bool() {
                _ if goes_deeper => mutate_json(rng, &mut fields[&name]),
                true => _ = fields.remove(&name),
                false => _ = fields.insert(edge(rng).to_string(), fields[&name].clone()),
            }
        }
        Value::Bool(flag) if goes_deeper => *flag ^= true,
        Value::Number(number) if goes_deeper && number.is_f64() => {
            *value = pick(rng, &[0.0, -1.0, 1.0, 5e-324, 1e39, f64::MAX, f64::MIN]).into()
        }
        Value::Number(_) | Value::Null if goes_deeper => *value = edge(rng).into(),
        Value::String(text) if goes_deeper => {
            let (long, wide) = ("x".repeat(pick(rng, &[255, 256, 70_000])), "é".repeat(200));
            *text = pick(rng, &["", "1", ".", "a/b", "\0", "rows", "counters", "f16", "int8", &long, &wide])
                .into();
        }
        _ => {
            *value =
                pick(rng, &[json!(null), json!(-1), json!(0.5), json!(""), json!([]), json!({}), json!(true)])
        }
    }
}

//! RDMA reads beside `ib_read_bw`, from rxe1 to rxe0 in `scripts/rxe-guest`. Prints Markdown.

use std::collections::VecDeque;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use recore_common::Result;
use recore_transfer::{Access, Direction, Endpoint, Extent};
use serde_json::json;

const ROUNDS: usize = 7;
const LONG: Duration = Duration::from_secs(120);

struct Work {
    name: &'static str,
    bytes: u64,
    batch: u64,
    /// In a run, and in flight at once.
    batches: u64,
    window: u64,
}

const WORKS: [Work; 2] = [
    Work { name: "64 KiB", bytes: 64 << 10, batch: 1, batches: 512, window: 32 },
    Work { name: "512 B, in batches of 64", bytes: 512, batch: 64, batches: 256, window: 8 },
];

fn main() -> Result<()> {
    println!("\n### RDMA reads on emulated Soft-RoCE, in MB/s, beside `ib_read_bw`\n");
    println!("| Reads | Polling | Event-driven |\n| --- | --- | --- |");
    for work in &WORKS {
        let mut rates: [Vec<f64>; 4] = Default::default();
        for _ in 0..ROUNDS {
            let round = [ours(work, "poll")?, theirs(work, 1), ours(work, "event")?, theirs(work, 2)];
            rates.iter_mut().zip(round).for_each(|(rates, rate)| rates.push(rate));
        }
        let [polling, one_pair, event_driven, two_pairs] = rates.map(median);
        let best = one_pair.max(two_pairs);
        let versus = |ours: f64| format!("**{:.2}x** ({ours:.1} / {best:.1})", ours / best);
        println!("| {} | {} | {} |", work.name, versus(polling), versus(event_driven));
    }
    Ok(())
}

fn median(mut rates: Vec<f64>) -> f64 {
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2]
}

fn ours(work: &Work, completion: &str) -> Result<f64> {
    let endpoint = |device, completion| {
        let options = json!({"transport": "rdma", "rdma": {"device": device, "completion": completion}});
        Endpoint::new(serde_json::from_value(options).unwrap())
    };
    // The owner sleeps, as perftest's does.
    let (owner, reader) = (endpoint("rxe0", "event")?, endpoint("rxe1", completion)?);
    let listener = owner.listen(":0")?;
    let connection = reader.connect(&listener.address().to_string())?;
    let Work { bytes, batch, batches, window, .. } = *work;
    let local = reader.regions().allocate((batch * bytes) as usize, Access::Local)?;
    let remote = owner.regions().allocate((2 * batch * bytes) as usize, Access::Read)?;
    let read = || {
        let extents = (0..batch).map(|at| Extent { local: at * bytes, remote: 2 * at * bytes, len: bytes });
        connection.start_transfer(Direction::Read, &local, remote.descriptor(), extents.collect())
    };
    // The first use registers both regions.
    read()?.wait(LONG)?;

    let start = Instant::now();
    let mut in_flight = (0..window).map(|_| read()).collect::<Result<VecDeque<_>>>()?;
    for started in window..window + batches {
        in_flight.pop_front().unwrap().wait(LONG)?;
        in_flight.extend((started < batches).then(read).transpose()?);
    }
    Ok((batches * batch * bytes) as f64 / start.elapsed().as_secs_f64() / 1e6)
}

/// It polls, and has as many requests in flight as we do.
fn theirs(work: &Work, pairs: u64) -> f64 {
    let Work { bytes, batch, batches, window, .. } = *work;
    let (count, depth) = (batches * batch / pairs, window * batch / pairs);
    let flags =
        format!("-x 1 -F -N --output bandwidth -s {bytes} -l {batch} -q {pairs} -n {count} -t {depth}");
    let command = |device| {
        let mut command = Command::new("ib_read_bw");
        command.args(["-d", device]).args(flags.split(' ')).stderr(Stdio::null());
        command
    };
    let mut server = command("rxe0").stdout(Stdio::null()).spawn().expect("perftest is installed");
    // The client fails until the server listens.
    let output = (0..20).find_map(|_| {
        thread::sleep(Duration::from_millis(300));
        command("rxe1").arg("127.0.0.1").output().ok().filter(|output| output.status.success())
    });
    let text = String::from_utf8(output.expect("ib_read_bw failed").stdout).unwrap();
    server.wait().unwrap();
    let mebibytes: f64 = text.split_whitespace().last().and_then(|rate| rate.parse().ok()).expect(&text);
    mebibytes * 1.048_576
}

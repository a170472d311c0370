//! Seeded histories of a store on a small disk whose bits flip, against a model: no wrong row, no checkpoint
//! gone unasked, and always a way forward.

use std::collections::{BTreeMap, BTreeSet};

use recore_common::{Error, Result, Status};
use recore_engine::*;

use crate::fake_disk::FakeDisk;
use crate::{Fixture, exec, keys, reader, scramble};

const KEYS: u64 = 3000;
const TABLES: [(&str, usize); 2] = [("narrow", 8), ("wide", 120)];

/// For each table, each key's version, which decides its row.
type State = BTreeMap<String, BTreeMap<u64, u32>>;

#[derive(Clone)]
struct Kept {
    name: Option<String>,
    state: State,
    is_undone: bool,
}

/// What `docs/guides/storage.md` says of checkpoints.
#[derive(Default)]
struct Model {
    now: State,
    kept: BTreeMap<u64, Kept>,
    head: Option<u64>,
    /// The one that the store was opened at, rolled back to or last saved as.
    base: Option<u64>,
    keep: usize,
}

impl Model {
    fn trim(&mut self, also: Option<u64>) {
        let newest =
            |is_undone| self.kept.iter().rev().filter(move |it| it.1.is_undone == is_undone).map(|it| *it.0);
        let kept =
            Vec::from_iter(newest(false).chain(newest(true)).take(self.keep).chain(self.head).chain(also));
        self.kept.retain(|id, it| kept.contains(id) || it.name.is_some());
    }

    fn save(&mut self, id: u64, name: Option<String>) {
        let (base, head) = (self.base, self.head);
        for (&old, it) in &mut self.kept {
            it.name.take_if(|old| Some(&*old) == name.as_ref());
            if Some(old) >= base {
                it.is_undone = Some(old) > base;
            }
        }
        self.kept.insert(id, Kept { name, state: self.now.clone(), is_undone: false });
        (self.head, self.base) = (Some(id), Some(id));
        self.trim(head.filter(|_| base != head));
    }

    fn go_to(&mut self, id: Option<u64>) {
        (self.base, self.now) = (id, id.map(|id| self.kept[&id].state.clone()).unwrap_or_default());
    }
}

fn row(key: u64, version: u32, width: usize) -> impl Iterator<Item = f32> {
    [version as f32].into_iter().chain((1..width).map(move |at| (key * 128 + at as u64) as f32))
}

/// The version of a row that is whole and under its own key.
fn version(key: u64, values: &[f32]) -> u32 {
    assert!(row(key, values[0] as u32, values.len()).eq(values.iter().copied()), "key {key} has a wrong row");
    values[0] as u32
}

fn saved_state(snapshot: Result<CheckpointReader>) -> Result<State> {
    let mut state = State::new();
    for table in snapshot?.tables() {
        let (rows, width) =
            (state.entry(table.description().name.clone()).or_default(), table.description().width);
        table.read(|run| {
            let mut versions =
                run.keys.iter().zip(run.rows.chunks(width)).map(|(&key, it)| (key, version(key, it)));
            assert!(versions.all(|(key, version)| rows.insert(key, version).is_none()));
            Ok::<(), Error>(())
        })?;
    }
    Ok(state)
}

fn live_state(engine: Engine) -> (Engine, Result<State>) {
    let (mut engine, mut state) = (engine, Ok(State::new()));
    for table in engine.tables().all() {
        let store = Fixture { engine, table };
        let rows =
            store.try_scan(500).map(|all| all.iter().map(|(&key, it)| (key, version(key, it))).collect());
        state = state.and_then(|mut state| {
            rows.map(|rows| state.insert(store.table.name().into(), rows)).map(|_| state)
        });
        engine = store.engine;
    }
    (engine, state)
}

/// How often each thing happened, so that a test can tell that its histories reached it.
type Tally = BTreeMap<&'static str, u64>;

struct History<'a> {
    seed: u64,
    is_alone: bool,
    draws: u64,
    disk: FakeDisk,
    capacity: u64,
    engine: Option<Engine>,
    reader: Option<Engine>,
    model: Model,
    /// The files that have been damaged since the last repair.
    damaged: BTreeSet<String>,
    /// Whether that was more than one bit.
    has_lost_records: bool,
    tally: &'a mut Tally,
}

fn open(memory: Option<u64>, directory: DirectoryOptions) -> Result<Engine> {
    Engine::new(exec(1, Kernels::best()), memory, Some(directory))
}

impl History<'_> {
    fn draw(&mut self, below: u64) -> u64 {
        self.draws += 1;
        (scramble(self.draws, self.seed + 1) >> 20) % below
    }

    fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items = Vec::from_iter(items);
        (!items.is_empty()).then(|| items.swap_remove(self.draw(items.len() as u64) as usize))
    }

    fn pick_checkpoint(&mut self) -> Option<u64> {
        self.pick(Vec::from_iter(self.model.kept.keys().copied()))
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// For a history that fails, which is then run alone.
    fn show(&self, what: impl std::fmt::Display) {
        if self.is_alone {
            let sizes = Vec::from_iter(self.disk.files().into_iter().map(|(name, it)| (name, it.len())));
            println!("{what}, with {} bytes free: {sizes:?}", self.disk.free_bytes());
        }
    }

    fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    fn has_damaged_segment(&self) -> bool {
        self.damaged.iter().any(|name| name.ends_with("segment"))
    }

    fn some_keys(&mut self) -> Vec<u64> {
        let (first, count, stride) = (self.draw(KEYS), 1 + self.draw(900), 1 + self.draw(4));
        (first..KEYS).step_by(stride as usize).take(count as usize).map(|key| key + 1).collect()
    }

    fn directory(&self) -> &Directory {
        self.engine().directory().unwrap()
    }

    fn write(&mut self) -> Result<()> {
        let ((name, width), ids) = (TABLES[self.draw(4).min(1) as usize], self.some_keys());
        let table = self.engine().create_table(name, width, Settings::default().into(), true)?;
        self.model.now.entry(name.into()).or_default();
        let version = self.draws as u32;
        let rows: Vec<f32> = ids.iter().flat_map(|&key| row(key, version, width)).collect();
        let rows = Matrix::new("rows", &rows, None, (ids.len(), width))?;
        self.engine().apply(Mutation::Write(vec![Write::new(table, keys(&ids), rows, None)?]))?;
        self.model.now.get_mut(name).unwrap().extend(ids.into_iter().map(|key| (key, version)));
        Ok(())
    }

    fn delete(&mut self, name: &str, ids: &[u64]) {
        let deleted = self
            .engine()
            .apply(Mutation::Delete(&self.engine().tables().get(name).unwrap(), ids))
            .unwrap()
            .count;
        let rows = self.model.now.get_mut(name).unwrap();
        assert_eq!(deleted, ids.iter().filter_map(|key| rows.remove(key)).count() as u64);
    }

    fn checkpoint(&mut self, name: Option<&str>) -> Result<()> {
        let saved = crate::checkpoint(self.engine(), Label::new(name, None)?)?;
        self.model.save(saved.id, name.map(Into::into));
        Ok(())
    }

    /// After a call that takes a checkpoint if there are changes.
    fn note_any_save(&mut self) {
        let head = CheckpointReader::list(self.disk.shared()).unwrap().head;
        if let Some(id) = head.filter(|&id| Some(id) > self.model.kept.keys().last().copied()) {
            self.model.save(id, None);
        }
    }

    fn compact(&mut self) -> Result<()> {
        let result = self.directory().compact();
        self.note_any_save();
        result
    }

    /// Says whether it went.
    fn drop_checkpoint(&mut self, id: u64) -> Result<bool> {
        let result = self.directory().remove(&id.to_string());
        if Some(id) != self.model.head {
            result.unwrap();
            self.model.kept.remove(&id);
            return Ok(true);
        }
        if result.is_ok() {
            // The next is saved beside it if that fits after all, and else in its place, which leaves the others.
            let listed = self.directory().catalog()?.checkpoints;
            let (new, mut others) = (listed.last().unwrap().id, self.model.kept.clone());
            others.remove(&id);
            self.model.save(new, None);
            self.model.kept.remove(&id);
            for it in listed.iter().filter(|it| it.id != new) {
                self.model.kept.insert(it.id, Kept { is_undone: it.is_undone, ..others[&it.id].clone() });
            }
            self.count("dropped heads");
        }
        match result {
            Err(Error { status: Status::InvalidArgument, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn tier(&mut self) -> (Option<u64>, bool) {
        [(None, false), (Some(200_000), false), (Some(200_000), true)][self.draw(3) as usize]
    }

    fn reopen(&mut self) -> Result<()> {
        if let Some(how) = self.engine.is_some().then(|| self.draw(3)) {
            self.engine().close(how == 0)?;
            self.engine = None;
            self.note_any_save();
            if how == 2 {
                self.reader = None;
                self.disk = self.disk.after_power_loss(self.draws).with_capacity(self.capacity);
            }
        }
        let at = self.pick_checkpoint().filter(|_| self.draw(3) == 0);
        let keep = Some(1 + self.draw(4) as u32).filter(|_| self.draw(3) == 0);
        let (memory, index_on_ssd) = self.tier();
        let checkpoint = at.map(|id| id.to_string());
        let directory =
            DirectoryOptions { checkpoint, keep, index_on_ssd, ..DirectoryOptions::new(self.disk.shared()) };
        self.engine = Some(match open(memory, directory) {
            Err(Error { status: Status::Disk, message: cause }) => panic!("it does not open: {cause}"),
            opened => opened?,
        });
        self.model.go_to(at.or(self.model.head));
        if let Some(keep) = keep.filter(|&keep| keep as usize != self.model.keep) {
            self.model.keep = keep as usize;
            self.model.trim(self.model.base);
        }
        Ok(())
    }

    fn follow(&mut self) -> Result<()> {
        let memory = self.tier().0;
        let reader = self.reader.take().map_or_else(|| open(memory, reader(self.disk.shared())), Ok)?;
        reader.checkpoints()?.refresh()?;
        let (reader, state) = live_state(reader);
        assert!(state? == self.model.head.map(|id| self.model.kept[&id].state.clone()).unwrap_or_default());
        self.reader = Some(reader).filter(|_| self.draw(2) == 0);
        Ok(())
    }

    fn damage(&mut self) {
        let (files, has_segment) = (self.disk.files(), self.has_damaged_segment());
        let is_fit =
            |name: &String| !(self.damaged.contains(name) || has_segment && name.ends_with("segment"));
        let fit =
            files.iter().filter(|(name, bytes)| !bytes.is_empty() && *name != "foreign" && is_fit(name));
        let mut fit = Vec::from_iter(fit.map(|(name, it)| (name.clone(), it.len())));
        // The newest segments have the rows that an older checkpoint has too.
        if self.draw(3) == 0 {
            fit = Vec::from_iter(fit.into_iter().rfind(|it| it.0.ends_with("segment")));
        }
        let Some((name, size)) = self.pick(fit) else { return };
        let (at, bit) = (self.draw(size as u64) as usize, self.draw(8));
        let span = if name.ends_with("segment") { [0, 3, 3, 700][self.draw(4) as usize] } else { 0 };
        self.disk.change_bytes(&name, |bytes| match span {
            0 => bytes[at] ^= 1 << bit,
            3 => bytes[at..].iter_mut().take(span).for_each(|byte| *byte = !*byte),
            _ => bytes[at..].iter_mut().take(span).for_each(|byte| *byte = 0),
        });
        self.has_lost_records |= span > 0;
        self.damaged.insert(name);
    }

    fn step(&mut self) -> Result<()> {
        let table = self.pick(Vec::from_iter(self.model.now.keys().cloned()));
        let call = self.draw(40);
        self.show(format_args!("call {call}"));
        match (call, table, self.pick_checkpoint()) {
            (0..=11, ..) => self.write()?,
            (12..=15, Some(table), _) => {
                let ids = self.some_keys();
                self.delete(&table, &ids);
            }
            (16, Some(table), _) => {
                assert_eq!(self.engine().apply(Mutation::DropTable(&table)).map(|it| it.count > 0), Ok(true));
                self.model.now.remove(&table);
            }
            (17..=21, ..) => self.checkpoint(None)?,
            (22, ..) => self.checkpoint(Some(["a", "b"][self.draws as usize % 2]))?,
            // Readers would make it wait for them.
            (23 | 24, ..) if self.reader.is_none() => self.compact()?,
            (25 | 26, ..) => _ = self.directory().compact_round()?,
            (27, _, Some(id)) => {
                match self.directory().roll_back(&id.to_string()) {
                    Err(Error { status: Status::Disk, message: cause }) => {
                        panic!("it does not roll back: {cause}")
                    }
                    result => result?,
                }
                self.model.head = Some(id);
                self.model.go_to(Some(id));
            }
            (28, _, Some(id)) if self.reader.is_none() => _ = self.drop_checkpoint(id)?,
            (29..=31, ..) => self.reopen()?,
            (32, ..) => self.follow()?,
            (33, ..) => self.disk.fill_with("foreign"),
            (34, ..) => _ = self.disk.remove("foreign"),
            (35 | 36, ..) => self.damage(),
            (37, _, Some(id)) => {
                assert!(
                    saved_state(self.directory().reader(Some(&id.to_string())))?
                        == self.model.kept[&id].state
                );
            }
            _ => self.check_rows()?,
        }
        Ok(())
    }

    fn check_rows(&mut self) -> Result<()> {
        let (engine, state) = live_state(self.engine.take().unwrap());
        self.engine = Some(engine);
        state.map(|state| assert!(state == self.model.now))
    }

    fn check_list(&self) {
        let catalog = CheckpointReader::list(self.disk.shared()).unwrap();
        let listed = Vec::from_iter(catalog.checkpoints.into_iter().map(|it| (it.id, it.label.name)));
        assert_eq!(listed, Vec::from_iter(self.model.kept.iter().map(|(&id, it)| (id, it.name.clone()))));
        assert_eq!(catalog.head, self.model.head);
    }

    /// Does what the error says, and only what a store can do: whatever else fills the disk stays.
    fn free_space(&mut self) -> Result<()> {
        let is_full = |result: Result<()>| match result {
            Err(Error { status: Status::Disk, .. }) => Ok(true),
            result => result.map(|()| false),
        };
        self.reader = None;
        self.count("full disks");
        let mut tries = 0..30;
        while is_full(self.checkpoint(None))? {
            self.show("no space");
            assert!(tries.next().is_some(), "there is no way forward: {:?}", self.checkpoint(None));
            let old =
                Vec::from_iter(self.model.kept.keys().copied().filter(|&id| Some(id) != self.model.head));
            let rows: usize = self.model.now.values().map(BTreeMap::len).sum();
            if let Some(id) = self.pick(old) {
                self.drop_checkpoint(id)?;
            } else if self.model.head.is_none_or(|id| self.drop_checkpoint(id) != Ok(true)) {
                assert!(rows > 0, "an empty store cannot be saved");
                for (name, rows) in self.model.now.clone() {
                    self.delete(
                        &name,
                        &Vec::from_iter(
                            rows.into_keys().enumerate().filter(|it| it.0 % 4 < 3).map(|it| it.1),
                        ),
                    );
                }
            }
            self.check_list();
        }
        self.show("saved");
        // What no checkpoint needs then comes back.
        if !self.has_damaged_segment() {
            self.compact().unwrap();
            let record_bytes = |name: &str| 12 + 4 * TABLES.iter().find(|it| it.0 == name).unwrap().1;
            let tables = self.model.kept.values().flat_map(|it| &it.state);
            let needed: usize = tables.map(|(name, rows)| rows.len() * record_bytes(name)).sum();
            let files = self.disk.files();
            let segments = files.iter().filter(|it| it.0.ends_with("segment"));
            assert!(segments.map(|it| it.1.len()).sum::<usize>() <= needed);
        }
        Ok(())
    }

    fn meet_damage(&mut self, message: &str) {
        assert!(self.has_damaged_segment() && message.contains("recore repair"), "{message}");
        self.reader = None;
        // A writer that has met the damage heals it, or does not report success.
        if self.engine.is_some() && self.check_rows().is_ok() {
            let has_met = self
                .model
                .kept
                .keys()
                .any(|id| saved_state(self.directory().reader(Some(&id.to_string()))).is_err());
            if has_met && self.checkpoint(None).is_ok() {
                assert!(
                    saved_state(CheckpointReader::open(self.disk.shared(), None)).unwrap() == self.model.now
                );
                self.count("heals");
            }
        }
        self.repair();
    }

    fn repair(&mut self) {
        (self.engine, self.reader) = (None, None);
        let (before, dest) = (self.disk.files(), FakeDisk::default().with_capacity(4 * self.capacity));
        let (found, _) = Repair::open(self.disk.shared()).unwrap().copy_to(dest.shared(), false).unwrap();
        assert!(self.disk.files() == before);
        let (expected, none) = (self.model.kept.clone(), Repaired::default());
        for (id, kept) in &mut self.model.kept {
            kept.state = saved_state(CheckpointReader::open(dest.shared(), Some(&id.to_string()))).unwrap();
            assert!(kept.state.keys().eq(expected[id].state.keys()));
            for (name, rows) in &kept.state {
                let told = found.iter().find(|it| (it.checkpoint, &it.table) == (*id, name)).unwrap_or(&none);
                let right = &expected[id].state[name];
                for (key, version) in rows {
                    let source = told.older.get(&(*key as i64)).unwrap_or(id);
                    assert!(right.contains_key(key) && expected[source].state[name][key] == *version);
                }
                let absent = Vec::from_iter(right.keys().filter(|key| !rows.contains_key(key)));
                assert_eq!(absent.len() as u64, told.lost.len() as u64 + told.unknown);
                assert!(self.has_lost_records || absent.is_empty() && told.older.is_empty());
            }
        }
        for it in &found {
            let fates =
                [("corrected", it.corrected.len()), ("older", it.older.len()), ("lost", it.lost.len())];
            fates.into_iter().filter(|it| it.1 > 0).for_each(|it| self.count(it.0));
        }
        self.capacity = self.capacity.max(dest.used_bytes());
        self.disk = dest.with_capacity(self.capacity);
        (self.damaged, self.has_lost_records) = Default::default();
        self.reopen().unwrap();
    }

    fn run(&mut self) {
        self.reopen().unwrap();
        for _ in 0..80 {
            let result = self.step().or_else(|cause| match cause {
                Error { status: Status::Disk, .. } => self.free_space(),
                cause => Err(cause),
            });
            match result {
                Err(Error { status: Status::Damaged, message }) => self.meet_damage(&message),
                result => result.unwrap(),
            }
            self.check_list();
        }
        self.repair();
        self.check_rows().unwrap();
    }
}

/// `make histories` sets the variable, to a range of seeds.
#[test]
fn histories_on_a_small_disk_whose_bits_flip() {
    let seeds = std::env::var("RECORE_HISTORIES").unwrap_or("0..100".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let mut tally = Tally::new();
    let seeds: std::ops::Range<u64> = first.parse().unwrap()..end.parse().unwrap();
    let kinds = ["full disks", "dropped heads", "heals", "corrected", "older", "lost"];
    let is_covered =
        |tally: &Tally| seeds.clone().count() < 100 || kinds.iter().all(|kind| tally.contains_key(kind));
    // Which record a flipped bit hits depends on the tables' random salts, so a rare kind may take more seeds.
    for seed in seeds.start..seeds.end + 500 {
        if seed >= seeds.end && is_covered(&tally) {
            break;
        }
        println!("seed {seed}");
        let capacity = (700 + scramble(seed, 7) % 3500) << 10;
        History {
            seed,
            is_alone: seeds.clone().count() == 1,
            draws: 0,
            disk: FakeDisk::default().with_capacity(capacity),
            capacity,
            engine: None,
            reader: None,
            model: Model { keep: 2, ..Model::default() },
            damaged: BTreeSet::new(),
            has_lost_records: false,
            tally: &mut tally,
        }
        .run();
    }
    println!("{tally:?}");
    assert!(is_covered(&tally), "the histories should reach each of {kinds:?}");
}

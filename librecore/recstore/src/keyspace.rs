//! RecStore's one key space, with rows of any width: a table for each width, and each key in at most one.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, RwLock};

use bytemuck::{cast_slice, cast_slice_mut};
use recore_common::{Result, require};
use recore_engine::{
    Backend, Gradients, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Optimizer, Settings, Sgd,
    TableHandle, Write, mix, try_filled,
};
use serde_json::{Value, json};

use crate::protocol::extension::{ExtRequest, KeyPage, METADATA_WIDTH, ShardInfo};
use crate::protocol::payload::Item;

/// The only one that RecStore's server has.
pub const DEFAULT_OPTIMIZER: Optimizer = Optimizer::Sgd(Sgd {
    lr: 0.01,
    weight_decay: 0.0,
    momentum: 0.0,
    dampening: 0.0,
    nesterov: false,
    keras: false,
});

const PREFIX: &str = "recstore/";
/// It has a row for the hash of each name that has been registered.
const NAMES: &str = "recstore-names";
const METADATA: &str = "recstore-notes";

/// A call looks for its keys in every table.
const MAX_WIDTHS: usize = 256;

pub struct KeySpace {
    pub optimizer: Optimizer,
    /// If other processes may change the store too, a table that looks empty must stay.
    is_shared: bool,
    /// Held from reading metadata to setting it.
    metadata_lock: Mutex<()>,
    /// Write-locked by a mutation that involves several tables, so that no key is seen in two, or in none.
    tables_lock: RwLock<()>,
}

/// Keys with rows of one width.
#[derive(Default)]
struct KeyedRows {
    keys: Vec<u64>,
    rows: Vec<f32>,
}

impl KeyedRows {
    fn parts(&self) -> Result<(Keys<'_>, Matrix<'_>)> {
        let shape = (self.keys.len(), self.rows.len() / self.keys.len());
        Ok((Keys::new(&self.keys, None, None)?, Matrix::new("rows", &self.rows, None, shape)?))
    }
}

fn by_width<'a>(items: impl IntoIterator<Item = &'a Item<'a>>) -> Result<BTreeMap<usize, KeyedRows>> {
    let mut batches = BTreeMap::<usize, KeyedRows>::new();
    for item in items {
        let KeyedRows { keys, rows } = batches.entry(item.width()).or_default();
        keys.push(item.key);
        let start = rows.len();
        rows.try_reserve(item.width())?;
        rows.resize(start + item.width(), 0.0);
        cast_slice_mut(&mut rows[start..]).copy_from_slice(item.row);
    }
    Ok(batches)
}

pub fn table_name(width: usize) -> String {
    format!("{PREFIX}{width}")
}

pub fn tables(store: &dyn Backend) -> Vec<Arc<TableHandle>> {
    let is_ours = |table: &Arc<TableHandle>| {
        table.name().strip_prefix(PREFIX).is_some_and(|it| it.parse() == Ok(table.width()))
    };
    store.tables().all().into_iter().filter(is_ours).collect()
}

fn has_one_width(items: &[Item]) -> bool {
    items.iter().all(|item| item.width() == items[0].width())
}

/// It is stored, so it never changes.
fn key_of(name: &str) -> u64 {
    name.bytes().fold(name.len() as u64, |hash, byte| mix(hash ^ u64::from(byte)))
}

fn mask(store: &dyn Backend, table: &TableHandle, keys: &[u64]) -> Result<Vec<u8>> {
    let mut found = vec![0; keys.len()];
    store.contains(table, keys, &mut found).map(|()| found)
}

/// Makes the table if need be.
fn write_row(store: &dyn Backend, table: &str, key: u64, row: &[f32]) -> Result<()> {
    let (table, keys) = (store.create_table(table, row.len(), Settings::default().into(), true)?, [key]);
    let (keys, rows) = (Keys::new(&keys, None, None)?, Matrix::new("rows", row, None, (1, row.len()))?);
    store.apply(Mutation::Write(vec![Write::new(table, keys, rows, None)?])).map(drop)
}

pub fn get_metadata(store: &dyn Backend, key: u64) -> Result<u64> {
    let Some(table) = store.open_table(METADATA)? else { return Ok(0) };
    let (keys, mut value) = ([key], [0]);
    let out = MatrixMut::new("metadata", cast_slice_mut(&mut value), (1, METADATA_WIDTH))?;
    store.lookup(vec![Lookup::new(table, Keys::new(&keys, None, None)?, Missing::Zeros, out)?])?;
    Ok(value[0])
}

impl KeySpace {
    /// Refuses a store whose rows move by another optimizer.
    pub fn new(store: &dyn Backend, optimizer: Optimizer) -> Result<Self> {
        recore_engine::Description::new(NAMES, 1, Settings { optimizer, ..Settings::default() }).check()?;
        let other = tables(store).iter().map(|table| table.settings().optimizer).find(|it| *it != optimizer);
        require!(
            other.is_none(),
            "the store's rows were made with the optimizer {}; give that one",
            json!(other)
        );
        Ok(Self { optimizer, is_shared: false, ..Self::shared() })
    }

    /// For a store that others use too.
    pub fn shared() -> Self {
        Self {
            optimizer: DEFAULT_OPTIMIZER,
            is_shared: true,
            metadata_lock: Mutex::default(),
            tables_lock: RwLock::default(),
        }
    }

    fn table(&self, store: &dyn Backend, width: usize) -> Result<Arc<TableHandle>> {
        let name = table_name(width);
        if let Some(table) = store.open_table(&name)?.filter(|table| table.width() == width) {
            return Ok(table);
        }
        require!(tables(store).len() < MAX_WIDTHS, "a store has rows of at most {MAX_WIDTHS} widths");
        let settings = Settings { optimizer: self.optimizer, ..Settings::default() };
        store.create_table(&name, width, settings.into(), true)
    }

    /// Runs a mutation of these items.
    fn mutate(&self, store: &dyn Backend, items: &[Item], body: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(first) = items.first() else { return Ok(()) };
        let shared = self.tables_lock.read().unwrap();
        if matches!(&tables(store)[..], [only] if only.width() == first.width()) && has_one_width(items) {
            return body();
        }
        drop(shared);
        let (_exclusive, result) = (self.tables_lock.write().unwrap(), body());
        // An empty table would slow every later call.
        let is_empty = |table: &TableHandle| store.table_stats(table).is_ok_and(|it| it.rows == 0);
        for table in tables(store).iter().filter(|table| !self.is_shared && is_empty(table)) {
            _ = store.apply(Mutation::DropTable(table.name()));
        }
        result
    }

    /// Lends `take` an item for each key. `charge` hears of the rows' bytes before they are read.
    pub fn get<T>(
        &self,
        store: &dyn Backend,
        keys: &[u64],
        mut charge: impl FnMut(usize) -> Result<()>,
        take: impl FnOnce(&[Item]) -> Result<T>,
    ) -> Result<T> {
        let (_shared, tables) = (self.tables_lock.read().unwrap(), tables(store));
        let mut answers = Vec::new();
        for table in &tables {
            let mut positions: Vec<usize> = (0..keys.len()).collect();
            if tables.len() > 1 {
                let found = mask(store, table, keys)?;
                positions.retain(|&at| found[at] != 0);
            }
            charge(4 * positions.len() * table.width())?;
            let own: Vec<u64> = positions.iter().map(|&at| keys[at]).collect();
            let (mut rows, mut found) = (try_filled(0.0, own.len() * table.width())?, vec![0; own.len()]);
            let out = MatrixMut::new("rows", &mut rows, (own.len(), table.width()))?;
            let lookup = Lookup::new(table.clone(), Keys::new(&own, None, None)?, Missing::Zeros, out)?;
            store.lookup(vec![lookup.with_found(&mut found)?])?;
            answers.push((table.width(), positions, rows, found));
        }
        let mut items: Vec<Item> = keys.iter().map(|&key| Item { key, row: &[] }).collect();
        for (width, positions, rows, found) in &answers {
            let answers = positions.iter().zip(rows.chunks_exact(*width)).zip(found);
            answers
                .filter(|(_, found)| **found != 0)
                .for_each(|((&at, row), _)| items[at].row = cast_slice(row));
        }
        take(&items)
    }

    /// The last of equal keys wins. An item with no row deletes its key's.
    pub fn put(&self, store: &dyn Backend, items: &[Item]) -> Result<()> {
        self.mutate(store, items, || self.write(store, items))
    }

    fn write(&self, store: &dyn Backend, items: &[Item]) -> Result<()> {
        let batches = if has_one_width(items) {
            by_width(items)?
        } else {
            by_width(items.iter().map(|item| (item.key, item)).collect::<HashMap<_, _>>().into_values())?
        };
        let write = |(&width, batch)| {
            let (keys, rows) = KeyedRows::parts(batch)?;
            Write::new(self.table(store, width)?, keys, rows, None)
        };
        store.apply(Mutation::Write(batches.range(1..).map(write).collect::<Result<_>>()?))?;
        for table in tables(store) {
            let mut moved = batches.iter().filter(|(width, _)| **width != table.width());
            moved.try_for_each(|(_, batch)| store.apply(Mutation::Delete(&table, &batch.keys)).map(drop))?;
        }
        Ok(())
    }

    /// A key's gradients are applied one after another, at `lr` or else the optimizer's own rate.
    pub fn update(&self, store: &dyn Backend, items: &[Item], lr: Option<f64>) -> Result<()> {
        require!(items.iter().all(|item| item.width() > 0), "a gradient has a width of zero");
        let rounds = self.rounds(items)?.into_iter().map(by_width).collect::<Result<Vec<_>>>()?;
        let is_finite =
            |batch: &KeyedRows| batch.rows.iter().fold(true, |all, value| all & value.is_finite());
        require!(
            rounds.len() < 2 || rounds.iter().flat_map(BTreeMap::values).all(is_finite),
            "a gradient is NaN or infinite"
        );
        self.mutate(store, items, || {
            for table in tables(store) {
                for (width, batch) in rounds[0].iter().filter(|(width, _)| **width != table.width()) {
                    let fits = !mask(store, &table, &batch.keys)?.contains(&1);
                    require!(fits, "a gradient has width {width}, but its row has width {}", table.width());
                }
            }
            rounds.iter().enumerate().try_for_each(|(at, round)| {
                let part = |(&width, batch)| {
                    let (keys, grads) = KeyedRows::parts(batch)?;
                    let table = self.table(store, width)?;
                    let lr = lr.unwrap_or(table.lr());
                    Gradients::new(table, keys, grads)?.at_rate(lr)
                };
                let result = store.apply(Mutation::Update(round.iter().map(part).collect::<Result<_>>()?));
                result.map(drop).map_err(|cause| if at > 0 { cause.part_way() } else { cause })
            })
        })
    }

    /// Round `n` has each key's `n`th gradient. Plain SGD needs only one, since it may as well sum them.
    fn rounds<'a>(&self, items: &'a [Item<'a>]) -> Result<Vec<Vec<&'a Item<'a>>>> {
        if matches!(self.optimizer, Optimizer::Sgd(sgd) if sgd.weight_decay == 0.0) && has_one_width(items) {
            return Ok(vec![items.iter().collect()]);
        }
        let (mut rounds, mut seen) = (vec![Vec::new()], HashMap::new());
        for item in items {
            let (count, width) = seen.entry(item.key).or_insert((0, item.width()));
            require!(*width == item.width(), "key {} has gradients of two widths", item.key);
            rounds.resize_with(rounds.len().max(*count + 1), Vec::new);
            rounds[*count].push(item);
            *count += 1;
        }
        Ok(rounds)
    }

    /// Drops all rows, and has `fill` put new ones, while other calls wait. The names stay.
    pub fn replace(
        &self,
        store: &dyn Backend,
        fill: impl FnOnce(&dyn Fn(&[Item]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let _exclusive = self.tables_lock.write().unwrap();
        tables(store).iter().try_for_each(|it| store.apply(Mutation::DropTable(it.name())).map(drop))?;
        fill(&|items| self.write(store, items))
    }

    /// Drops all rows, and the metadata about them.
    pub fn clear(&self, store: &dyn Backend) -> Result<()> {
        self.replace(store, |_| store.apply(Mutation::DropTable(METADATA)).map(drop))
    }

    pub fn register(&self, store: &dyn Backend, name: &str) -> Result<()> {
        write_row(store, NAMES, key_of(name), &[1.0])
    }

    pub fn is_registered(&self, store: &dyn Backend, name: &str) -> Result<bool> {
        store.open_table(NAMES)?.map_or(Ok(false), |table| Ok(mask(store, &table, &[key_of(name)])? == [1]))
    }

    pub fn answer(&self, store: &dyn Backend, ask: ExtRequest) -> Result<Value> {
        Ok(match ask {
            ExtRequest::Info => {
                // A table that fails here has just been dropped.
                let count =
                    |table: &Arc<TableHandle>| Some((table.width(), store.table_stats(table).ok()?.rows));
                json!(ShardInfo {
                    optimizer: self.optimizer,
                    rows: tables(store).iter().filter_map(count).collect()
                })
            }
            ExtRequest::ListKeys { width, from } => {
                let mut listing = KeyPage::default();
                if let Some(table) = store.open_table(&width.map_or(METADATA.into(), table_name))? {
                    listing.next = store.list_keys(&table, from, &mut listing.keys)?;
                }
                json!(listing)
            }
            ExtRequest::GetMetadata { key } => get_metadata(store, key)?.into(),
            ExtRequest::InitMetadata { key, value } => {
                let _lock = self.metadata_lock.lock().unwrap();
                match get_metadata(store, key)? {
                    0 => write_row(store, METADATA, key, cast_slice(&[value])).map(|()| value)?.into(),
                    existing => existing.into(),
                }
            }
            ExtRequest::DeleteMetadata { key } => {
                if let Some(table) = store.open_table(METADATA)? {
                    store.apply(Mutation::Delete(&table, &[key]))?;
                }
                0.into()
            }
        })
    }
}

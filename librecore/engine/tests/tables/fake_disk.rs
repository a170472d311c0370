//! A disk in memory that knows what has been synced, so that it can lose power. It can fill up, and be made to fail.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use recore_engine::{Disk, File, Lease, Lock, OpenMode};

use crate::scramble;

const SECTOR: usize = 512;
const PAGE: usize = 4096;

/// Runs before each write, sync or change of a name, and can refuse it.
type Hook = Arc<dyn Fn(&FakeDisk) -> io::Result<()> + Send + Sync>;

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    synced: Vec<u8>,
    /// The sectors that a failed sync has given up on.
    lost: BTreeSet<usize>,
    /// The holders of shared locks, and of the exclusive one.
    locks: [Weak<()>; 2],
}

type Edit = (String, Option<Arc<Mutex<Inode>>>);
type Names = BTreeMap<String, Arc<Mutex<Inode>>>;

#[derive(Default)]
struct State {
    names: Names,
    synced: Names,
    /// Each change of names since the last sync: it is atomic, but may be lost whatever becomes of the others.
    changes: Vec<Vec<Edit>>,
    hook: Option<Hook>,
    sync_hook: Option<Arc<dyn Fn() + Send + Sync>>,
    before_next_read: Option<Box<dyn FnOnce() + Send>>,
    capacity: Option<u64>,
    scratch: Vec<Weak<Mutex<Inode>>>,
}

#[derive(Clone, Default)]
pub struct FakeDisk(Arc<Mutex<State>>);

fn change(names: &mut Names, edits: &[Edit]) {
    for (name, inode) in edits {
        names.remove(name);
        names.extend(inode.clone().map(|inode| (name.clone(), inode)));
    }
}

impl FakeDisk {
    pub fn holding(files: BTreeMap<String, Vec<u8>>) -> Self {
        let inode =
            |bytes: Vec<u8>| Arc::new(Mutex::new(Inode { synced: bytes.clone(), bytes, ..Inode::default() }));
        let names: Names = files.into_iter().map(|(name, bytes)| (name, inode(bytes))).collect();
        Self(Arc::new(Mutex::new(State { synced: names.clone(), names, ..State::default() })))
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let state = self.0.lock().unwrap();
        state.names.iter().map(|(name, inode)| (name.clone(), inode.lock().unwrap().bytes.clone())).collect()
    }

    pub fn with_capacity(self, bytes: u64) -> Self {
        self.0.lock().unwrap().capacity = Some(bytes);
        self
    }

    pub fn used_bytes(&self) -> u64 {
        let state = self.0.lock().unwrap();
        let inodes = state.names.values().cloned().chain(state.scratch.iter().filter_map(Weak::upgrade));
        inodes.map(|inode| inode.lock().unwrap().bytes.len().next_multiple_of(PAGE) as u64).sum()
    }

    /// As another program would.
    pub fn fill_with(&self, name: &str) {
        _ = self.remove(name);
        self.open(name, OpenMode::Create).unwrap().allocate(0..self.free_bytes()).unwrap();
    }

    /// As the medium would, whether or not the bytes were synced.
    pub fn change_bytes(&self, name: &str, change: impl Fn(&mut [u8])) {
        let inode = self.find(name).unwrap();
        let Inode { bytes, synced, .. } = &mut *inode.lock().unwrap();
        let is_synced = bytes == synced;
        change(bytes);
        if is_synced {
            change(synced);
        }
    }

    pub fn shared(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    pub fn set_hook(&self, hook: impl Fn(&FakeDisk) -> io::Result<()> + Send + Sync + 'static) {
        self.0.lock().unwrap().hook = Some(Arc::new(hook));
    }

    /// Runs before each sync of a file.
    pub fn set_sync_hook(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.0.lock().unwrap().sync_hook = Some(Arc::new(hook));
    }

    pub fn before_next_read(&self, action: impl FnOnce() + Send + 'static) {
        self.0.lock().unwrap().before_next_read = Some(Box::new(action));
    }

    /// What a power loss leaves. Of all that was not synced, seed 0 keeps nothing, 1 keeps the names but no
    /// bytes, 2 keeps everything, and others keep names, sizes and sectors at random.
    pub fn after_power_loss(&self, seed: u64) -> Self {
        let (state, mut draws) = (self.0.lock().unwrap(), 0..);
        let mut keeps = |is_name: bool| match seed {
            0..=2 => seed + u64::from(is_name) >= 2,
            _ => scramble(draws.next().unwrap(), seed) >> 63 == 0,
        };
        let mut names = state.synced.clone();
        state.changes.iter().filter(|_| keeps(true)).for_each(|edits| change(&mut names, edits));
        let mut left = |inode: &Inode| {
            let mut bytes = inode.synced.clone();
            bytes.resize(if keeps(false) { inode.bytes.len() } else { bytes.len() }, 0);
            for (old, new) in
                bytes.chunks_mut(SECTOR).zip(inode.bytes.chunks(SECTOR)).filter(|_| keeps(false))
            {
                old.iter_mut().zip(new).for_each(|(old, new)| *old = *new);
            }
            bytes
        };
        Self::holding(names.into_iter().map(|(name, inode)| (name, left(&inode.lock().unwrap()))).collect())
    }

    fn ask(&self) -> io::Result<()> {
        let hook = self.0.lock().unwrap().hook.clone();
        hook.map_or(Ok(()), |hook| hook(self))
    }

    fn find(&self, name: &str) -> io::Result<Arc<Mutex<Inode>>> {
        self.0.lock().unwrap().names.get(name).cloned().ok_or(ErrorKind::NotFound.into())
    }

    fn edit(&self, edits: Vec<Edit>) -> io::Result<()> {
        self.ask()?;
        let mut state = self.0.lock().unwrap();
        change(&mut state.names, &edits);
        state.changes.push(edits);
        Ok(())
    }
}

impl Disk for FakeDisk {
    fn path(&self) -> &Path {
        Path::new("fake")
    }

    fn make(&self) -> io::Result<()> {
        Ok(())
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.lock().unwrap().names.keys().cloned().collect())
    }

    fn open(&self, name: &str, access: OpenMode) -> io::Result<Arc<dyn File>> {
        if access == OpenMode::Create {
            match self.find(name) {
                Ok(inode) => {
                    let inode = &mut *inode.lock().unwrap();
                    (inode.bytes, inode.lost) = Default::default();
                }
                Err(_) => self.edit(vec![(name.into(), Some(Arc::default()))])?,
            }
        }
        Ok(Arc::new(FakeFile { disk: self.clone(), inode: self.find(name)? }))
    }

    fn scratch(&self) -> io::Result<Arc<dyn File>> {
        let inode = Arc::default();
        self.0.lock().unwrap().scratch.push(Arc::downgrade(&inode));
        Ok(Arc::new(FakeFile { disk: self.clone(), inode }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.edit(vec![(from.into(), None), (to.into(), Some(self.find(from)?))])
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.edit(vec![(name.into(), None)])
    }

    fn sync(&self) -> io::Result<()> {
        self.ask()?;
        let mut state = self.0.lock().unwrap();
        (state.synced, state.changes) = (state.names.clone(), Vec::new());
        Ok(())
    }

    fn free_bytes(&self) -> u64 {
        self.total_bytes().saturating_sub(self.used_bytes()) / PAGE as u64 * PAGE as u64
    }

    fn total_bytes(&self) -> u64 {
        self.0.lock().unwrap().capacity.unwrap_or(u64::MAX)
    }

    fn lock(&self, name: &str, lock: Lock) -> io::Result<Option<Lease>> {
        let inode = self.find(name)?;
        let (locks, kind) = (&mut inode.lock().unwrap().locks, usize::from(lock == Lock::Exclusive));
        if locks[1 - kind..].iter().any(|holders| holders.strong_count() > 0) {
            return Ok(None);
        }
        let lease = locks[kind].upgrade().unwrap_or_default();
        locks[kind] = Arc::downgrade(&lease);
        Ok(Some(Box::new(lease)))
    }
}

struct FakeFile {
    disk: FakeDisk,
    inode: Arc<Mutex<Inode>>,
}

impl FakeFile {
    /// The size that the disk has room for.
    fn limit(&self) -> u64 {
        let own = self.inode.lock().unwrap().bytes.len().next_multiple_of(PAGE) as u64;
        own.saturating_add(self.disk.free_bytes())
    }
}

impl File for FakeFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let action = self.disk.0.lock().unwrap().before_next_read.take();
        action.into_iter().for_each(|action| action());
        io::Read::read(
            &mut self.inode.lock().unwrap().bytes.get(offset as usize..).unwrap_or_default(),
            buffer,
        )
    }

    /// A write that fails gets half way, or as far as there is room.
    fn write_at(&self, new: &[u8], offset: u64) -> io::Result<()> {
        let (result, room) = (self.disk.ask(), self.limit().saturating_sub(offset));
        let result =
            result.and(if new.len() as u64 > room { Err(ErrorKind::StorageFull.into()) } else { Ok(()) });
        let new = &new[..room.min(if result.is_ok() { new.len() } else { new.len() / 2 } as u64) as usize];
        let (Inode { bytes, lost, .. }, end) =
            (&mut *self.inode.lock().unwrap(), offset as usize + new.len());
        lost.retain(|sector| !(offset as usize / SECTOR..end.div_ceil(SECTOR)).contains(sector));
        bytes.resize(bytes.len().max(end), 0);
        bytes[offset as usize..end].copy_from_slice(new);
        result
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.inode.lock().unwrap().bytes.len() as u64)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.disk.ask().map(|()| self.inode.lock().unwrap().bytes.resize(size as usize, 0))
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        if range.end > self.limit() {
            return Err(ErrorKind::StorageFull.into());
        }
        let bytes = &mut self.inode.lock().unwrap().bytes;
        bytes.resize(bytes.len().max(range.end as usize), 0);
        Ok(())
    }

    /// As on Linux, a sync that fails gives up on the bytes: reads still see them, but no later sync saves them,
    /// unless they are written again.
    fn sync(&self) -> io::Result<()> {
        let hook = self.disk.0.lock().unwrap().sync_hook.clone();
        hook.iter().for_each(|hook| hook());
        let result = self.disk.ask();
        let Inode { bytes, synced, lost, .. } = &mut *self.inode.lock().unwrap();
        let mut new = synced.clone();
        new.resize(bytes.len(), 0);
        for (sector, (old, now)) in new.chunks_mut(SECTOR).zip(bytes.chunks(SECTOR)).enumerate() {
            lost.extend((result.is_err() && old != now).then_some(sector));
            if !lost.contains(&sector) {
                old.copy_from_slice(now);
            }
        }
        if result.is_ok() {
            *synced = new;
        }
        result
    }
}

//! Where the copies of partitions should be: apart first, then even, and moving as few as that allows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use recore_engine::{PartitionSet, mix};

use crate::map::Map;

/// A server takes its share in about this many rounds, each from at most this many others. The changes to one
/// round's rows then come more slowly than it can copy them.
const ROUNDS: usize = 8;
const MAX_SOURCES: usize = 8;

/// The holders that each partition should have.
pub struct Plan(Vec<Vec<u16>>);

/// Copies that are to be made. Servers are given by their ids.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Move {
    pub source: u64,
    pub target: u64,
    pub partitions: PartitionSet,
}

/// A partition's copy, or its primary's role, that one member gives to another.
#[derive(Clone, Copy)]
struct Transfer {
    partition: usize,
    from: u16,
    to: u16,
}

/// The partitions that count towards each member's load.
struct Loads(Vec<BTreeSet<usize>>);

impl Loads {
    fn new(map: &Map, counted: impl Fn(&[u16]) -> &[u16]) -> Self {
        let mut loads = Self(vec![BTreeSet::new(); map.members.len()]);
        for (partition, holders) in map.holders.iter().enumerate() {
            counted(holders).iter().for_each(|&it| _ = loads.0[usize::from(it)].insert(partition));
        }
        loads
    }

    fn of(&self, member: u16) -> &BTreeSet<usize> {
        &self.0[usize::from(member)]
    }

    fn transfer(&mut self, Transfer { partition, from, to }: Transfer) {
        self.0[usize::from(from)].remove(&partition);
        self.0[usize::from(to)].insert(partition);
    }

    fn fullest_first(&self, members: &[u16]) -> Vec<u16> {
        let mut members = members.to_vec();
        members.sort_by_key(|&member| Reverse(self.of(member).len()));
        members
    }

    /// An augmenting path: transfers of different partitions, by which one member gets one fewer, and another
    /// that has two fewer gets one more. `takers` gives the members to try for a member's partition.
    fn find_path<'a>(
        &self,
        members: &[u16],
        takers: impl Fn(usize, u16) -> &'a [u16],
        is_allowed: impl Fn(Transfer) -> bool,
    ) -> Option<Vec<Transfer>> {
        let members = self.fullest_first(members);
        let least = self.of(*members.last()?).len();
        // What a fuller member reached in vain is of no use to an emptier one.
        let (mut is_reached, mut came_by) = (vec![false; self.0.len()], vec![None; self.0.len()]);
        for start in members.into_iter().take_while(|&it| self.of(it).len() >= least + 2) {
            let is_new = !std::mem::replace(&mut is_reached[usize::from(start)], true);
            let mut queue = VecDeque::from_iter(is_new.then_some(start));
            while let Some(from) = queue.pop_front() {
                let before = |it: &Transfer| came_by[usize::from(it.from)];
                let mut path = Vec::from_iter(std::iter::successors(came_by[usize::from(from)], before));
                for &partition in self.of(from) {
                    for &to in takers(partition, from) {
                        let transfer = Transfer { partition, from, to };
                        if is_reached[usize::from(to)]
                            || path.iter().any(|it| it.partition == partition)
                            || !is_allowed(transfer)
                        {
                            continue;
                        }
                        if self.of(to).len() + 2 <= self.of(start).len() {
                            path.push(transfer);
                            return Some(path);
                        }
                        (is_reached[usize::from(to)], came_by[usize::from(to)]) = (true, Some(transfer));
                        queue.push_back(to);
                    }
                }
            }
        }
        None
    }
}

struct Planner<'a> {
    map: &'a Map,
    /// The members that may hold copies.
    eligible: Vec<u16>,
    /// By member: numbers for its zone and its host, which compare faster than their names.
    domains: Vec<(usize, usize)>,
    holders: Vec<Vec<u16>>,
    loads: Loads,
}

impl<'a> Planner<'a> {
    fn new(map: &'a Map, eligible: Vec<u16>) -> Self {
        let mut numbers = BTreeMap::new();
        let mut number = |name: &'a str| {
            let next = numbers.len();
            *numbers.entry(name).or_insert(next)
        };
        let domains = map.members.iter().map(|it| (number(&it.zone), number(&it.host))).collect();
        let holders = vec![Vec::new(); map.holders.len()];
        Self { map, eligible, domains, holders, loads: Loads::new(map, |all| all) }
    }

    /// Whether the member adds a zone to the others, and whether a host.
    fn spread(&self, member: u16, others: impl Iterator<Item = u16>) -> (bool, bool) {
        let (zone, host) = self.domains[usize::from(member)];
        let others = others.map(|it| self.domains[usize::from(it)]);
        others.fold((true, true), |adds, it| (adds.0 && it.0 != zone, adds.1 && it.1 != host))
    }

    fn choose(&mut self, partition: usize, copies: usize) {
        let now = &self.map.holders[partition];
        now.iter().for_each(|&it| _ = self.loads.0[usize::from(it)].remove(&partition));
        for _ in 0..copies {
            let chosen = &self.holders[partition];
            let spread = |member: u16| self.spread(member, chosen.iter().copied());
            let merit = |&member: &u16| {
                let shuffled = mix((partition as u64) << 16 | u64::from(member));
                (spread(member), now.contains(&member), Reverse(self.loads.of(member).len()), shuffled)
            };
            let candidates = self.eligible.iter().copied().filter(|it| !chosen.contains(it));
            // No other member can be better than a present holder that adds a host and a zone.
            let is_kept = |&it: &u16| self.eligible.binary_search(&it).is_ok() && spread(it) == (true, true);
            let kept = now.iter().copied().filter(is_kept).max_by_key(merit);
            let Some(best) = kept.or_else(|| candidates.max_by_key(merit)) else { break };
            self.holders[partition].push(best);
            self.loads.0[usize::from(best)].insert(partition);
        }
    }

    fn keeps_apart(&self, Transfer { partition, from, to }: Transfer) -> bool {
        let planned = &self.holders[partition];
        let others = planned.iter().copied().filter(|&it| it != from);
        !planned.contains(&to) && self.spread(to, others.clone()) >= self.spread(from, others)
    }

    /// Transfers that even out the loads, and add nothing to what moves.
    fn find_free_path(&self) -> Option<Vec<Transfer>> {
        let takers = |partition: usize, from: u16| {
            let now = &self.map.holders[partition];
            if now.contains(&from) { &now[..] } else { &self.eligible[..] }
        };
        let is_allowed = |it: Transfer| self.keeps_apart(it) && self.eligible.binary_search(&it.to).is_ok();
        self.loads.find_path(&self.eligible, takers, is_allowed)
    }

    /// A copy that a fuller member can give to an emptier one.
    fn find_transfer(&self) -> Option<Transfer> {
        let (members, load) = (self.loads.fullest_first(&self.eligible), |it: u16| self.loads.of(it).len());
        members.iter().rev().find_map(|&to| {
            members.iter().take_while(|&&from| load(from) >= load(to) + 2).find_map(|&from| {
                // It starts anywhere, so that a member shares its partitions with many others.
                let seed = mix((load(to) as u64) << 16 | u64::from(to));
                let (held, start) = (self.loads.of(from), seed as usize % self.holders.len());
                let partitions = held.range(start..).chain(held.range(..start));
                partitions.map(|&partition| Transfer { partition, from, to }).find(|&it| self.keeps_apart(it))
            })
        })
    }

    fn transfer(&mut self, transfer @ Transfer { partition, from, to }: Transfer) {
        self.holders[partition].iter_mut().filter(|it| **it == from).for_each(|it| *it = to);
        self.loads.transfer(transfer);
    }

    /// It ends, since each path and each transfer lowers the sum of the squares of the loads.
    fn balance(&mut self) {
        loop {
            while let Some(path) = self.find_free_path() {
                path.into_iter().for_each(|it| self.transfer(it));
            }
            if std::iter::from_fn(|| self.find_transfer().map(|it| self.transfer(it))).count() == 0 {
                return;
            }
        }
    }
}

impl Plan {
    /// Draining members keep what too few others are left for.
    pub fn new(map: &Map) -> Self {
        let (replicas, mut eligible) = (map.replicas, Vec::from_iter(0..map.members.len() as u16));
        let is_staying = |&at: &u16| !map.members[usize::from(at)].is_draining;
        if eligible.iter().copied().filter(is_staying).count() >= replicas {
            eligible.retain(is_staying);
        }
        let mut planner = Planner::new(map, eligible);
        (0..map.holders.len()).for_each(|partition| planner.choose(partition, replicas));
        planner.balance();
        Self(planner.holders)
    }

    pub fn holders(&self) -> &[Vec<u16>] {
        &self.0
    }

    pub fn is_met_by(&self, map: &Map) -> bool {
        let is_same = |(planned, now): (&Vec<u16>, &Vec<u16>)| {
            planned.len() == now.len() && planned.iter().all(|it| now.contains(it))
        };
        self.0.iter().zip(&map.holders).all(is_same)
    }

    /// The next round's, for a map with no lost partition. Those with the fewest copies go first.
    pub fn moves(&self, map: &Map) -> Vec<Move> {
        let mut shares = vec![0usize; map.members.len()];
        self.0.iter().flatten().for_each(|&member| shares[usize::from(member)] += 1);
        let mut partitions = Vec::from_iter(0..self.0.len());
        partitions.sort_by_key(|&partition| map.holders[partition].len());
        let mut by_target = BTreeMap::<u16, BTreeMap<u16, PartitionSet>>::new();
        let mut given = vec![0; map.members.len()];
        for partition in partitions {
            let now = &map.holders[partition];
            for &target in self.0[partition].iter().filter(|it| !now.contains(it)) {
                let sources = by_target.entry(target).or_default();
                let most = shares[usize::from(target)].div_ceil(ROUNDS);
                let has_room = sources.values().map(PartitionSet::len).sum::<usize>() < most;
                let usable = now
                    .iter()
                    .filter(|it| has_room && (sources.len() < MAX_SOURCES || sources.contains_key(it)));
                if let Some(&source) = usable.min_by_key(|&&it| given[usize::from(it)]) {
                    sources.entry(source).or_default().insert(partition);
                    given[usize::from(source)] += 1;
                }
            }
        }
        let id = |member: u16| map.members[usize::from(member)].id;
        let moves = |(target, sources): (u16, BTreeMap<u16, PartitionSet>)| {
            sources.into_iter().map(move |(source, partitions)| Move {
                source: id(source),
                target: id(target),
                partitions,
            })
        };
        by_target.into_iter().flat_map(moves).collect()
    }

    /// Adds the copies that have been made, and drops those that they replace. `planned_for` is the map that
    /// this was made for.
    pub fn apply(&self, planned_for: &Map, done: &[Move], map: &mut Map) {
        for Move { target, partitions, .. } in done {
            let Some(target) = map.position(*target) else { continue };
            partitions.iter().for_each(|partition| map.holders[partition].push(target as u16));
        }
        let positions =
            Vec::from_iter(planned_for.members.iter().map(|it| Some(map.position(it.id)? as u16)));
        for (planned, now) in self.0.iter().zip(&mut map.holders) {
            let present = |&member: &u16| positions[usize::from(member)].filter(|it| now.contains(it));
            *now = planned.iter().map(present).collect::<Option<_>>().unwrap_or(now.clone());
        }
    }
}

impl Map {
    /// Reorders each partition's holders so that members are primaries equally often. No row moves.
    pub fn balance_primaries(&mut self) {
        let members = Vec::from_iter(0..self.members.len() as u16);
        let mut loads = Loads::new(self, |holders| holders.get(..1).unwrap_or_default());
        while let Some(path) = loads.find_path(&members, |partition, _| &self.holders[partition], |_| true) {
            for transfer in path {
                self.holders[transfer.partition].sort_by_key(|&holder| holder != transfer.to);
                loads.transfer(transfer);
            }
        }
    }
}

//! Where the copies of partitions should be: apart first, then even, and moving as few as that allows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use recore_engine::{PartitionSet, mix};

use crate::map::{Map, Node};

/// A server takes its share in about this many rounds, each from at most this many others. The changes to one round's
/// rows then come more slowly than it can copy them.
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

struct Planner<'a> {
    map: &'a Map,
    /// The members that may hold copies.
    eligible: Vec<u16>,
    holders: Vec<Vec<u16>>,
    /// By member.
    held: Vec<BTreeSet<usize>>,
}

impl Planner<'_> {
    /// Whether the member adds a zone to the others, and whether a host.
    fn spread(&self, member: u16, others: impl Iterator<Item = u16> + Clone) -> (bool, bool) {
        let node = |at: u16| -> &Node { &self.map.members[usize::from(at)] };
        let (own, mut others) = (node(member), others.map(node));
        (others.clone().all(|it| it.zone != own.zone), others.all(|it| it.host != own.host))
    }

    fn load(&self, member: u16) -> usize {
        self.held[usize::from(member)].len()
    }

    fn choose(&mut self, partition: usize, copies: usize) {
        let now = &self.map.holders[partition];
        now.iter().for_each(|&it| _ = self.held[usize::from(it)].remove(&partition));
        for _ in 0..copies {
            let chosen = &self.holders[partition];
            let merit = |&member: &u16| {
                let shuffled = mix((partition as u64) << 16 | u64::from(member));
                (
                    self.spread(member, chosen.iter().copied()),
                    now.contains(&member),
                    Reverse(self.load(member)),
                    shuffled,
                )
            };
            let Some(best) =
                self.eligible.iter().copied().filter(|it| !chosen.contains(it)).max_by_key(merit)
            else {
                break;
            };
            self.holders[partition].push(best);
            self.held[usize::from(best)].insert(partition);
        }
    }

    /// A copy that a fuller member can give to an emptier one. If it must be `free`, that adds nothing to what moves.
    fn find_transfer(&self, free: bool) -> Option<(usize, u16, u16)> {
        let mut members = self.eligible.clone();
        members.sort_by_key(|&member| self.load(member));
        let can_give = |partition: usize, from: u16, to: u16| {
            let (now, planned) = (&self.map.holders[partition], &self.holders[partition]);
            let others = planned.iter().copied().filter(|&it| it != from);
            (!free || !now.contains(&from) || now.contains(&to))
                && !planned.contains(&to)
                && self.spread(to, others.clone()) >= self.spread(from, others)
        };
        members.iter().find_map(|&to| {
            members.iter().rev().take_while(|&&from| self.load(from) >= self.load(to) + 2).find_map(|&from| {
                let partition = self.held[usize::from(from)].iter().find(|&&it| can_give(it, from, to))?;
                Some((*partition, from, to))
            })
        })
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
        let held = (0..map.members.len()).map(|member| map.held_by(member).iter().collect()).collect();
        let mut planner = Planner { map, eligible, holders: vec![Vec::new(); map.holders.len()], held };
        (0..map.holders.len()).for_each(|partition| planner.choose(partition, replicas));
        while let Some((partition, from, to)) =
            planner.find_transfer(true).or_else(|| planner.find_transfer(false))
        {
            planner.holders[partition].iter_mut().filter(|it| **it == from).for_each(|it| *it = to);
            planner.held[usize::from(from)].remove(&partition);
            planner.held[usize::from(to)].insert(partition);
        }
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
        let most = self.0.iter().map(Vec::len).sum::<usize>().div_ceil(ROUNDS * map.members.len());
        let mut partitions = Vec::from_iter(0..self.0.len());
        partitions.sort_by_key(|&partition| map.holders[partition].len());
        let mut by_target = BTreeMap::<u16, BTreeMap<u16, PartitionSet>>::new();
        let mut given = vec![0; map.members.len()];
        for partition in partitions {
            let now = &map.holders[partition];
            for &target in self.0[partition].iter().filter(|it| !now.contains(it)) {
                let sources = by_target.entry(target).or_default();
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

    /// Adds the copies that have been made, and drops those that they replace. `planned_for` is the map that this was made for.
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
        let mut primaries = Vec::from_iter(
            (0..self.members.len()).map(|it| BTreeSet::from_iter(self.primaries_of(it).iter())),
        );
        while let Some(path) = self.find_path(&primaries) {
            for (partition, to) in path {
                let holders = &mut self.holders[partition];
                primaries[usize::from(holders[0])].remove(&partition);
                primaries[usize::from(to)].insert(partition);
                holders.sort_by_key(|&holder| holder != to);
            }
        }
    }

    /// Partitions with their new primaries, by which one member gets one fewer, and another that has two fewer gets one more.
    fn find_path(&self, primaries: &[BTreeSet<usize>]) -> Option<Vec<(usize, u16)>> {
        let mut members = Vec::from_iter(0..primaries.len());
        members.sort_by_key(|&member| Reverse(primaries[member].len()));
        // What a fuller member reached in vain is of no use to an emptier one.
        let (mut is_reached, mut came_by) = (vec![false; members.len()], vec![None; members.len()]);
        for start in members {
            let mut queue =
                VecDeque::from_iter((!std::mem::replace(&mut is_reached[start], true)).then_some(start));
            while let Some(member) = queue.pop_front() {
                if primaries[member].len() + 2 <= primaries[start].len() {
                    let step = |to: usize| came_by[to].map(|partition| (partition, to as u16));
                    let before = |&(partition, _): &(usize, u16)| step(self.holders[partition][0].into());
                    return Some(std::iter::successors(step(member), before).collect());
                }
                for &partition in &primaries[member] {
                    for holder in self.holders[partition].iter().map(|&it| usize::from(it)) {
                        if !std::mem::replace(&mut is_reached[holder], true) {
                            came_by[holder] = Some(partition);
                            queue.push_back(holder);
                        }
                    }
                }
            }
        }
        None
    }
}

//! Simulated clusters that grow and shrink, each driven to the end as the leader's rebalancer would.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use recore_engine::{PARTITIONS, PartitionSet};
use recore_replication::{Map, Node, Plan, Report};

const SIZES: [usize; 14] = [1, 2, 3, 4, 5, 7, 8, 13, 31, 64, 100, 171, 255, 256];

/// Servers take turns among this many hosts and zones. Zero gives each its own host, or no zone.
#[derive(Clone, Copy, Debug, Default)]
struct Layout {
    hosts: u64,
    zones: u64,
}

impl Layout {
    fn node(self, id: u64) -> Node {
        let host = id.checked_rem(self.hosts).unwrap_or(id);
        let zone = host.checked_rem(self.zones).map_or(String::new(), |it| format!("zone-{it}"));
        Node { id, host: format!("host-{host}"), zone, ..Node::default() }
    }

    fn form(self, servers: usize, replicas: usize) -> Map {
        let report = |id| Report { node: self.node(id), ..Report::default() };
        let mut map = Map::form(1, replicas, &Vec::from_iter((0..servers as u64).map(report))).unwrap();
        map.balance_primaries();
        map
    }
}

#[derive(Debug, Default)]
struct Cost {
    /// The copies that each server has received, by id.
    received: BTreeMap<u64, usize>,
    rounds: usize,
    /// Of one `Plan::new` and one `balance_primaries`.
    longest_planning: Duration,
}

impl Cost {
    fn copies(&self) -> usize {
        self.received.values().sum()
    }
}

fn settle(map: &mut Map) -> Cost {
    let (mut cost, mut balancing) = (Cost::default(), Duration::ZERO);
    loop {
        let began = Instant::now();
        let plan = Plan::new(map);
        cost.longest_planning = cost.longest_planning.max(began.elapsed() + balancing);
        if plan.is_met_by(map) {
            return cost;
        }
        let (before, moves) = (map.clone(), plan.moves(map));
        for it in &moves {
            let held = |id| before.held_by(before.position(id).unwrap());
            assert!(it.partitions.without(held(it.source)).is_empty(), "a source lacks a partition");
            assert!(it.partitions.intersection(held(it.target)).is_empty(), "a target has one already");
            *cost.received.entry(it.target).or_default() += it.partitions.len();
        }
        plan.apply(&before, &moves, map);
        let stays = |&at: &usize| !map.members[at].is_draining || !map.held_by(at).is_empty();
        map.select(&Vec::from_iter((0..map.members.len()).filter(stays)));
        let began = Instant::now();
        map.balance_primaries();
        balancing = began.elapsed();

        assert!(map.is_valid());
        for (old, new) in before.holders.iter().zip(&map.holders) {
            assert!(new.len() >= old.len().min(map.replicas), "a round has dropped a copy");
        }
        cost.rounds += 1;
        assert!(cost.rounds <= 32, "it does not settle");
    }
}

fn join(map: &mut Map, node: Node) -> Cost {
    map.add(node, PartitionSet::default());
    settle(map)
}

fn drain(map: &mut Map, member: usize) -> Cost {
    map.members[member].is_draining = true;
    settle(map)
}

fn lose(map: &mut Map, member: usize) -> Cost {
    map.select(&Vec::from_iter((0..map.members.len()).filter(|&at| at != member)));
    map.balance_primaries();
    settle(map)
}

/// The fewest and the most that any member has, among the first `ranks` holders of each partition.
fn extremes(map: &Map, ranks: usize) -> (usize, usize) {
    let mut counts = vec![0; map.members.len()];
    map.holders.iter().flat_map(|it| it.iter().take(ranks)).for_each(|&it| counts[usize::from(it)] += 1);
    (*counts.iter().min().unwrap(), *counts.iter().max().unwrap())
}

#[track_caller]
fn assert_even(map: &Map) {
    let (copies, primaries) = (extremes(map, usize::MAX), extremes(map, 1));
    assert!(
        copies.1 - copies.0 <= 1 && primaries.1 - primaries.0 <= 1,
        "{} servers with {} replicas have {copies:?} copies and {primaries:?} primaries",
        map.members.len(),
        map.replicas
    );
}

#[track_caller]
fn assert_apart(map: &Map) {
    let domains: [fn(&Node) -> &str; 2] = [|it| &it.host, |it| &it.zone];
    for domain in domains {
        let most = BTreeSet::from_iter(map.members.iter().map(domain)).len().min(map.replicas);
        for holders in &map.holders {
            let nodes = Vec::from_iter(holders.iter().map(|&it| &map.members[usize::from(it)]));
            assert_eq!(nodes.len(), map.replicas.min(map.members.len()));
            assert_eq!(BTreeSet::from_iter(nodes.iter().map(|it| domain(it))).len(), most, "{nodes:?}");
        }
    }
}

#[track_caller]
fn check_join(map: &mut Map, node: Node) -> Cost {
    let (id, context) = (node.id, (map.members.len(), map.replicas));
    let cost = join(map, node);
    assert_even(map);
    assert_eq!(Vec::from_iter(cost.received.keys()), [&id], "{context:?}: others have received copies");
    assert!(cost.copies() <= PARTITIONS * map.replicas / map.members.len(), "{context:?}: {cost:?}");
    cost
}

#[track_caller]
fn check_leave(map: &Map, member: usize, leave: fn(&mut Map, usize) -> Cost) -> (Map, Cost) {
    let mut next = map.clone();
    let cost = leave(&mut next, member);
    assert_eq!(next.position(map.members[member].id), None);
    assert_even(&next);
    assert_eq!(cost.copies(), map.held_by(member).len(), "{:?}", (map.members.len(), map.replicas));
    (next, cost)
}

fn check_sizes(sizes: impl Iterator<Item = usize>) {
    let (layout, mut random) = (Layout::default(), fastrand::Rng::with_seed(1));
    for (servers, replicas) in sizes.flat_map(|it| (1..=it.min(3)).map(move |replicas| (it, replicas))) {
        let mut map = layout.form(servers, replicas);
        assert_even(&map);
        assert_eq!(settle(&mut map).rounds, 0);
        if servers > replicas {
            check_leave(&map, random.usize(..servers), drain);
        }
        if servers > replicas && replicas > 1 {
            check_leave(&map, random.usize(..servers), lose);
        }
        check_join(&mut map, layout.node(servers as u64));
    }
}

#[test]
fn a_change_of_one_server_moves_only_its_share() {
    check_sizes(SIZES.into_iter());
}

#[test]
#[ignore = "slow"]
fn every_size_moves_only_one_servers_share() {
    check_sizes(1..=256);
}

fn grow_and_shrink(most: usize) {
    let (layout, mut random) = (Layout::default(), fastrand::Rng::with_seed(2));
    for replicas in 1..=3 {
        let mut map = layout.form(replicas, replicas);
        (replicas..most).for_each(|id| _ = check_join(&mut map, layout.node(id as u64)));
        while map.members.len() > replicas {
            let leave = if replicas > 1 && random.bool() { lose } else { drain };
            map = check_leave(&map, random.usize(..map.members.len()), leave).0;
        }
    }
}

#[test]
fn a_cluster_stays_even_as_it_grows_and_shrinks() {
    grow_and_shrink(24);
}

#[test]
#[ignore = "slow"]
fn every_step_to_256_servers_and_back_is_even() {
    grow_and_shrink(256);
}

#[test]
fn copies_are_on_different_hosts_and_in_different_zones() {
    let mut random = fastrand::Rng::with_seed(3);
    let cases = [(4, 1, 0), (6, 2, 0), (12, 4, 0), (12, 0, 2), (12, 0, 3), (24, 6, 3), (256, 64, 4)];
    for (servers, hosts, zones) in cases {
        for replicas in 2..=3 {
            let layout = Layout { hosts, zones };
            let mut map = layout.form(servers, replicas);
            assert_apart(&map);
            assert_even(&map);
            join(&mut map, layout.node(servers as u64));
            assert_apart(&map);
            drain(&mut map, random.usize(..servers));
            assert_apart(&map);
            lose(&mut map, random.usize(..servers));
            assert_apart(&map);
        }
    }
}

#[test]
fn uneven_hosts_and_zones_still_keep_copies_apart() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..12 {
        let (layout, replicas) =
            (Layout { hosts: random.u64(1..8), zones: random.u64(0..4) }, random.usize(2..=3));
        let mut map = layout.form(replicas, replicas);
        for _ in 0..3 {
            for _ in 0..random.usize(1..4) {
                map.add(layout.node(random.u64(8..)), PartitionSet::default());
            }
            settle(&mut map);
            assert_apart(&map);
        }
    }
}

#[test]
fn a_draining_server_keeps_what_no_other_can_take() {
    let mut map = Layout::default().form(2, 2);
    assert_eq!(drain(&mut map, 0).copies(), 0);
    assert_eq!(map.least_copies(), 2);
}

/// Calls wait while the coordinator plans. `--nocapture` shows the figures.
#[test]
fn planning_for_256_servers_is_quick() {
    for (layout, replicas) in [Layout::default(), Layout { hosts: 64, zones: 4 }]
        .into_iter()
        .flat_map(|layout| (1..=3).map(move |replicas| (layout, replicas)))
    {
        let mut map = layout.form(255, replicas);
        let mut costs = vec![("join", check_join(&mut map, layout.node(255)))];
        costs.push(("drain", check_leave(&map, 7, drain).1));
        costs.extend((replicas > 1).then(|| ("loss", check_leave(&map, 7, lose).1)));
        let (copies, primaries) = (extremes(&map, usize::MAX), extremes(&map, 1));
        println!("{layout:?}, {replicas} replicas: {copies:?} copies, {primaries:?} primaries");
        for (change, cost) in costs {
            let (copies, Cost { rounds, longest_planning, .. }) = (cost.copies(), cost);
            println!("  {change}: {copies} copies in {rounds} rounds; planning takes {longest_planning:.1?}");
            assert!(longest_planning < Duration::from_millis(500));
        }
    }
}

#[test]
fn planning_a_large_change_is_quick() {
    for (before, after) in [(3, 6), (3, 256), (128, 256)] {
        let mut map = Layout { hosts: 0, zones: 2 }.form(before, 3);
        // The third zone is small, and must have a copy of every partition.
        let layout = |id| Layout { hosts: 0, zones: if id < before as u64 + 8 { 3 } else { 2 } };
        (before as u64..after).for_each(|id| map.add(layout(id).node(id), PartitionSet::default()));
        let Cost { rounds, longest_planning, .. } = settle(&mut map);
        assert_apart(&map);
        println!("{before} to {after} servers: {rounds} rounds; planning takes {longest_planning:.1?}");
        assert!(longest_planning < Duration::from_millis(500));
    }
}

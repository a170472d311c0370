//! Choosing a port's address, and which of two hosts' ports to join.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::verbs::abi::{IBV_GID_TYPE_ROCE_V2, ibv_gid_entry};

/// Ports can reach each other only within one of these. The better come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    #[serde(rename = "infiniband")]
    InfiniBand,
    RoceV2Ipv4,
    RoceV2Ipv6,
    RoceV2LinkLocal,
    RoceV1,
}

impl Network {
    pub fn of(entry: &ibv_gid_entry, is_ethernet: bool) -> Self {
        let gid = Ipv6Addr::from(entry.gid);
        match (is_ethernet, entry.gid_type == IBV_GID_TYPE_ROCE_V2, gid.to_ipv4_mapped()) {
            (false, ..) => Self::InfiniBand,
            (_, false, _) => Self::RoceV1,
            (.., Some(_)) => Self::RoceV2Ipv4,
            _ if gid.is_unicast_link_local() => Self::RoceV2LinkLocal,
            _ => Self::RoceV2Ipv6,
        }
    }

    /// Whether a port on it may reach only its own link, as one does that nobody has given an address.
    fn is_link_local(self) -> bool {
        matches!(self, Self::RoceV2LinkLocal | Self::RoceV1)
    }
}

/// An active port, as it is offered to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rail {
    pub device: String,
    pub port: u8,
    pub network: Network,
    pub gid: Ipv6Addr,
    pub lid: u16,
    /// As the verbs number it.
    pub mtu: u32,
    pub largest_request: u32,
    pub gigabits: u16,
    /// Whether it is on the NUMA node of the thread that connects.
    pub is_near: bool,
    /// Ethernet does, and so do a traffic class and a virtual function of an InfiniBand adapter.
    #[serde(default)]
    pub needs_global_header: bool,
}

impl Rail {
    /// A GID has no mask, so we go by the usual ones: /24 for IPv4, and otherwise /64.
    pub fn shares_subnet_with(&self, other: &Self) -> bool {
        let common_bits = (self.gid.to_bits() ^ other.gid.to_bits()).leading_zeros();
        common_bits >= if self.network == Network::RoceV2Ipv4 { 96 + 24 } else { 64 }
    }

    /// Both sides must agree on it, or an adapter may drop the other's packets.
    pub fn uses_global_header_with(&self, other: &Self) -> bool {
        self.needs_global_header || other.needs_global_header || !self.shares_subnet_with(other)
    }
}

/// The entry that was asked for, or else the first on the best network.
///
/// The table also has the addresses of other network namespaces, such as a pod's host, and those cannot be used.
pub fn choose_gid(
    gids: &[ibv_gid_entry],
    port: u8,
    is_ethernet: bool,
    index: Option<u8>,
    is_own: impl Fn(IpAddr) -> bool,
) -> Option<&ibv_gid_entry> {
    let is_usable = |entry: &ibv_gid_entry| {
        let gid = Ipv6Addr::from(entry.gid);
        !is_ethernet || gid.is_unicast_link_local() || is_own(gid.to_canonical())
    };
    gids.iter()
        .filter(|entry| entry.port_num == u32::from(port) && u8::try_from(entry.gid_index).is_ok())
        .filter(|entry| index.map_or_else(|| is_usable(entry), |index| u32::from(index) == entry.gid_index))
        .min_by_key(|entry| (Network::of(entry, is_ethernet), entry.gid_index))
}

/// The client's and the server's place in the best pair. Both sides run this, and so agree.
///
/// Link-local addresses come last, since all have one prefix, whichever link they are on. Then being on one
/// rail counts most, since a network may join no others: the same subnet, then the same name, as hosts of
/// one make have. Equal pairs take turns, which spreads connections over the adapters.
pub fn pair(client: &[Rail], server: &[Rail], turn: usize) -> Option<(usize, usize)> {
    let merit = |&(a, b): &(usize, usize)| {
        let (a, b) = (&client[a], &server[b]);
        let same_name = (&a.device, a.port) == (&b.device, b.port);
        let near_ends = u8::from(a.is_near) + u8::from(b.is_near);
        (
            !a.network.is_link_local(),
            a.shares_subnet_with(b),
            same_name,
            a.gigabits.min(b.gigabits),
            near_ends,
        )
    };
    let mut pairs: Vec<_> = (0..client.len()).flat_map(|a| (0..server.len()).map(move |b| (a, b))).collect();
    pairs.retain(|&(a, b)| client[a].network == server[b].network);
    let best = pairs.iter().map(merit).max()?;
    pairs.retain(|pair| merit(pair) == best);
    Some(pairs[turn % pairs.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rail(device: &str, ip: &str, is_near: bool) -> Rail {
        let gid = format!("::ffff:{ip}").parse().unwrap();
        let (device, network) = (device.into(), Network::RoceV2Ipv4);
        Rail {
            device,
            port: 1,
            network,
            gid,
            lid: 0,
            mtu: 5,
            largest_request: 1 << 30,
            gigabits: 400,
            is_near,
            needs_global_header: true,
        }
    }

    /// Four adapters, each on a subnet of its own, and two on each NUMA node.
    fn host(number: usize, node: usize) -> Vec<Rail> {
        (0..4).map(|n| rail(&format!("mlx5_{n}"), &format!("10.0.{n}.{number}"), n / 2 == node)).collect()
    }

    #[test]
    fn connections_take_turns_on_the_near_rails() {
        let pairs: Vec<_> = (0..3).filter_map(|turn| pair(&host(1, 1), &host(2, 1), turn)).collect();
        assert_eq!(pairs, [(2, 2), (3, 3), (2, 2)]);
    }

    #[test]
    fn the_same_rail_beats_the_near_node() {
        let pairs: Vec<_> = (0..4).filter_map(|turn| pair(&host(1, 0), &host(2, 1), turn)).collect();
        assert_eq!(pairs, [(0, 0), (1, 1), (2, 2), (3, 3)]);
    }

    #[test]
    fn the_subnet_finds_the_rail_when_names_differ() {
        let server = [rail("mlx5_0", "10.0.9.2", true), rail("mlx5_1", "10.0.3.2", false)];
        assert_eq!(pair(&host(1, 0), &server, 0), Some((3, 1)));
    }

    #[test]
    fn the_name_finds_the_rail_in_a_routed_network() {
        let server = [rail("mlx5_7", "10.1.0.2", true), rail("mlx5_2", "10.2.0.2", false)];
        assert_eq!(pair(&host(1, 0), &server, 0), Some((2, 1)));
    }

    #[test]
    fn a_slow_management_port_loses_though_it_is_near() {
        let mut rails = host(1, 0);
        rails[..2].iter_mut().for_each(|rail| rail.gigabits = 25);
        assert_eq!(pair(&rails, &rails, 0), Some((2, 2)));
    }

    #[test]
    fn different_networks_do_not_pair() {
        let infiniband = Rail { network: Network::InfiniBand, ..rail("mlx5_0", "10.0.0.2", true) };
        assert_eq!(pair(&host(1, 0), &[infiniband], 0), None);
        assert_eq!(pair(&host(1, 0), &[], 0), None);
    }

    #[test]
    fn a_port_with_no_address_loses_to_routed_rails_and_serves_if_it_is_the_only_one() {
        let unaddressed = |host: u8| Rail {
            network: Network::RoceV2LinkLocal,
            gid: format!("fe80::{host}").parse().unwrap(),
            ..rail("mlx5_9", "0.0.0.0", true)
        };
        let [client, server] =
            [1, 2].map(|at| [unaddressed(at), rail("mlx5_0", &format!("10.{at}.0.1"), false)]);
        assert_eq!(pair(&client, &server, 0), Some((1, 1)));
        assert_eq!(pair(&client, &server[..1], 0), Some((0, 0)));
    }

    #[test]
    fn both_sides_use_the_global_header_if_either_needs_it() {
        let port = |gid: &str, needs_global_header| Rail {
            network: Network::InfiniBand,
            gid: gid.parse().unwrap(),
            needs_global_header,
            ..rail("hfi1_0", "0.0.0.0", true)
        };
        let physical = port("fe80::1", false);
        for (peer, uses) in
            [(port("fe80::2", false), false), (port("fe80::2", true), true), (port("fec0::2", false), true)]
        {
            assert_eq!(
                [physical.uses_global_header_with(&peer), peer.uses_global_header_with(&physical)],
                [uses; 2]
            );
        }
    }

    /// From each entry's address and RoCE version.
    fn gids(table: &[(&str, u32)]) -> Vec<ibv_gid_entry> {
        let entry = |(&(gid, gid_type), gid_index): (&(&str, u32), u32)| {
            let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
            ibv_gid_entry { gid, gid_index, gid_type, port_num: 1, ..<_>::default() }
        };
        table.iter().zip(0..).map(entry).collect()
    }

    #[test]
    fn the_default_gid_is_roce_v2_and_routable() {
        let gids = gids(&[
            ("fe80::1", 1),
            ("fe80::1", 2),
            ("fd00::1", 2),
            ("::ffff:10.0.0.1", 1),
            ("::ffff:10.0.0.1", 2),
        ]);
        let chosen = |count, port, index| {
            choose_gid(&gids[..count], port, true, index, |_| true).map(|gid| gid.gid_index)
        };
        assert_eq!([5, 4, 2, 1].map(|count| chosen(count, 1, None)), [4, 2, 1, 0].map(Some));
        assert_eq!([chosen(5, 1, Some(3)), chosen(5, 1, Some(5)), chosen(5, 2, None)], [Some(3), None, None]);
        assert_eq!(choose_gid(&gids[2..], 1, false, None, |_| false).unwrap().gid_index, 2);
    }

    #[test]
    fn a_pod_on_a_shared_adapter_takes_its_own_gid() {
        let addresses = ["fe80::1", "::ffff:10.0.0.1", "::ffff:10.0.0.7", "::ffff:10.0.0.8"];
        let gids = gids(addresses.map(|gid| [(gid, 1), (gid, 2)]).as_flattened());
        let chosen = |own: &str, index| {
            choose_gid(&gids, 1, true, index, |address| address.to_string() == own).unwrap().gid_index
        };
        assert_eq!(["10.0.0.1", "10.0.0.7", "10.0.0.8", "none"].map(|own| chosen(own, None)), [3, 5, 7, 1]);
        assert_eq!(chosen("10.0.0.7", Some(3)), 3);
    }
}

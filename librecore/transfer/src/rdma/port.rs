//! The ports that an endpoint may use.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;
use std::sync::Arc;

use recore_common::{Result, bail};

use super::rails::{Network, Rail, choose_gid};
use super::settings::Settings;
use super::verbs::abi::*;
use super::verbs::{Device, SYSFS};

pub struct Port {
    pub(super) device: Arc<Device>,
    pub(super) rail: Rail,
    pub(super) gid_index: u8,
}

impl Port {
    /// Those that are active now and fit the settings. Never none.
    pub fn find(devices: &[Arc<Device>], settings: &Settings) -> Result<Vec<Self>> {
        let (mut ports, mut faults) = (Vec::new(), Vec::new());
        for device in devices {
            for number in settings.port.map_or(1..=device.limits().phys_port_cnt, |port| port..=port) {
                match Self::new(device, number, settings) {
                    Ok(port) => ports.push(port),
                    Err(fault) => faults.push(format!("{} port {number} {fault}", device.name())),
                }
            }
        }
        if ports.is_empty() {
            bail!(Unavailable, "RDMA has no active port to use: {}", faults.join("; "));
        }
        Ok(ports)
    }

    fn new(device: &Arc<Device>, number: u8, settings: &Settings) -> Result<Self, String> {
        if number > device.limits().phys_port_cnt {
            return Err("does not exist".into());
        }
        let unknown = |cause| format!("is in an unknown state ({cause})");
        let port = device.port(number).map_err(unknown)?;
        if port.state != IBV_PORT_ACTIVE {
            return Err("is down".into());
        }
        if settings.pkey_index >= port.pkey_tbl_len.max(1) {
            return Err(format!("has no partition key at pkey_index {}", settings.pkey_index));
        }
        let (gids, is_ethernet) =
            (device.gids().map_err(unknown)?, port.link_layer == IBV_LINK_LAYER_ETHERNET);
        let gid = choose_gid(&gids, number, is_ethernet, settings.gid_index, is_own).ok_or_else(|| {
            settings.gid_index.map_or("has no GID".into(), |index| format!("has no GID at index {index}"))
        })?;
        let rail = Rail {
            device: device.name().into(),
            port: number,
            network: Network::of(gid, is_ethernet),
            gid: gid.gid.into(),
            lid: port.lid,
            mtu: port.active_mtu,
            largest_request: port.max_msg_sz,
            gigabits: number_in(device.name(), &format!("ports/{number}/rate")).unwrap_or(0),
            is_near: number_in(device.name(), "device/numa_node").is_some_and(thread_is_on),
            needs_global_header: is_ethernet
                || port.flags & IBV_QPF_GRH_REQUIRED != 0
                || settings.traffic_class != 0,
        };
        Ok(Self { device: device.clone(), rail, gid_index: gid.gid_index as u8 })
    }

    pub fn address_of(&self, peer: &Rail, settings: &Settings) -> ibv_ah_attr {
        ibv_ah_attr {
            is_global: self.rail.uses_global_header_with(peer).into(),
            dgid: peer.gid.octets(),
            sgid_index: self.gid_index,
            hop_limit: u8::MAX,
            traffic_class: settings.traffic_class,
            dlid: peer.lid,
            sl: settings.service_level,
            port_num: self.rail.port,
            ..<_>::default()
        }
    }
}

/// Whether this thread's network namespace has the address. Nothing is sent.
fn is_own(address: IpAddr) -> bool {
    !UdpSocket::bind((address, 0)).is_err_and(|cause| cause.kind() == ErrorKind::AddrNotAvailable)
}

/// The whole number with which one of an adapter's files begins.
fn number_in(device: &str, file: &str) -> Option<u16> {
    let text = fs::read_to_string(format!("{SYSFS}/{device}/{file}")).ok()?;
    text.split([' ', '.', '\n']).next()?.parse().ok()
}

fn thread_is_on(node: u16) -> bool {
    Path::new(&format!("/sys/devices/system/node/node{node}/cpu{}", rustix::thread::sched_getcpu())).exists()
}

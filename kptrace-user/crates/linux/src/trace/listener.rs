//! Reads the kernel's trace messages, and ties each to the packet that it is about.

use std::{collections::HashMap, io, os::fd::OwnedFd};

use model::{
    event::{OuterHeader, RuleHit, TracedPacket, Verdict},
    facts::rules::{TableFamily, TableId},
    net::{Address, Family, Tuple},
    time::Moment,
};
use rustix::{
    io::Errno,
    net::{self, RecvFlags, netlink::SocketAddrNetlink},
};

use super::TABLE_PREFIX;
use crate::netlink::{self, Attributes};

const TRACE_MESSAGE: u16 = 0x0a11;
const SOCKET_BUFFER: usize = 8 << 20;
/// Read no more than this at once, so that a flood of traces cannot starve the ring buffer.
const BATCH: usize = 20_000;
const MAX_RUNS: usize = 4096;

/// `NFTA_TRACE_*`, which the bindings lack.
mod attribute {
    pub const TABLE: u16 = 1;
    pub const CHAIN: u16 = 2;
    pub const HANDLE: u16 = 3;
    pub const KIND: u16 = 4;
    pub const VERDICT: u16 = 5;
    pub const ID: u16 = 6;
    pub const NETWORK_HEADER: u16 = 8;
    pub const TRANSPORT_HEADER: u16 = 9;
    pub const POLICY: u16 = 16;
    /// Inside `VERDICT`.
    pub const CODE: u16 = 1;
}

pub struct Listener {
    socket: OwnedFd,
    runs: Runs,
    /// How often the socket has overflowed, for the caller to take.
    pub overflows: u64,
}

impl Listener {
    pub fn open() -> io::Result<Self> {
        let socket = netlink::open_netfilter()?;
        net::sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTRACE - 1)))?;
        Ok(Self { socket, runs: Runs::default(), overflows: 0 })
    }

    pub fn read(&mut self) -> io::Result<Vec<RuleHit>> {
        let mut hits = Vec::new();
        let mut buffer = [0; 4096];
        for _ in 0..BATCH {
            match net::recv(&self.socket, &mut buffer[..], RecvFlags::empty()) {
                Ok((length, _)) => hits.extend(self.runs.decode(&buffer[..length], host::now())),
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(Errno::NOBUFS) => {
                    self.overflows += 1;
                    // The lost message may have said that an id now means another packet.
                    self.runs.0.clear();
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(hits)
    }
}

/// Each packet's way through one base chain, by trace id. Only its first message has the headers.
#[derive(Default)]
struct Runs(HashMap<u32, Run>);

struct Run {
    packet: TracedPacket,
    table: TableId,
    base_chain: smol_str::SmolStr,
}

impl Runs {
    fn decode(&mut self, message: &[u8], time: Moment) -> Option<RuleHit> {
        let (header, attributes) = message.split_first_chunk::<20>()?;
        if u16::from_ne_bytes([header[4], header[5]]) != TRACE_MESSAGE {
            return None;
        }
        let attributes = Attributes(attributes);
        let (id, table, chain) =
            (attributes.be32(attribute::ID)?, attributes.text(attribute::TABLE)?, attributes.text(attribute::CHAIN)?);
        if let Some(network) = attributes.bytes(attribute::NETWORK_HEADER) {
            self.0.remove(&id);
            if table.starts_with(TABLE_PREFIX) {
                return None;
            }
            if self.0.len() >= MAX_RUNS {
                self.0.clear();
            }
            let packet = packet(network, attributes.bytes(attribute::TRANSPORT_HEADER).unwrap_or_default())?;
            let table = TableId::in_kernel(TableFamily::from_number(header[16])?, &table, &chain);
            self.0.insert(id, Run { packet, table, base_chain: chain.as_ref().into() });
        }
        let run = self.0.get(&id).filter(|run| *run.table.name == *table)?;
        let (handle, code) = match attributes.be32(attribute::KIND)? as i32 {
            libc::NFT_TRACETYPE_POLICY => (None, attributes.be32(attribute::POLICY)?),
            libc::NFT_TRACETYPE_RULE | libc::NFT_TRACETYPE_RETURN => (
                Some(attributes.be64(attribute::HANDLE)?),
                attributes.nested(attribute::VERDICT).be32(attribute::CODE)?,
            ),
            _ => return None,
        };
        let hit = RuleHit {
            time,
            packet: run.packet,
            table: run.table.clone(),
            base_chain: run.base_chain.clone(),
            chain: chain.into(),
            handle,
            verdict: verdict(code),
        };
        if hit.verdict != Verdict::Continue {
            self.0.remove(&id);
        }
        Some(hit)
    }
}

/// The upper bits hold a queue's number or an errno; nftables' own verdicts are small negatives.
fn verdict(code: u32) -> Verdict {
    match (code & 0xff) as i32 {
        libc::NF_DROP => Verdict::Drop,
        libc::NF_ACCEPT => Verdict::Accept,
        libc::NF_STOLEN => Verdict::Stolen,
        libc::NF_QUEUE => Verdict::Queue,
        _ => Verdict::Continue,
    }
}

fn packet(network: &[u8], transport: &[u8]) -> Option<TracedPacket> {
    let be16 = |bytes: &[u8], at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let be32 = |at: usize| Some(u32::from_be_bytes(*transport.get(at..)?.first_chunk()?));
    let (family, protocol, source, destination, id) = match network.first()? >> 4 {
        4 => (Family::Ipv4, *network.get(9)?, 12, 16, be16(network, 4)?),
        6 => (Family::Ipv6, *network.get(6)?, 8, 24, 0),
        _ => return None,
    };
    let is_ip_in_ip = matches!(protocol, 4 | 41);
    let address = |ip: usize, port: usize| {
        let port = if is_ip_in_ip { 0 } else { be16(transport, port)? };
        Some(Address { ip: family.ip(network.get(ip..)?)?, port })
    };
    let tuple = Tuple { source: address(source, 0)?, destination: address(destination, 2)? };
    if is_ip_in_ip || i32::from(protocol) == libc::IPPROTO_UDP {
        return Some(TracedPacket::Outer(OuterHeader { tuple, id }));
    }
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    match transport.get(13)? & (SYN | ACK) {
        0 => None,
        SYN => Some(TracedPacket::Syn { sequence: be32(4)?, tuple }),
        _ => Some(TracedPacket::Reply { sequence: be32(8)?.wrapping_sub(1), tuple: tuple.reversed() }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::netlink::Writer;
    use model::facts::rules::Backend;

    fn message(chain: &str, code: i32, has_headers: bool) -> Vec<u8> {
        let mut bytes = vec![0; 20];
        bytes[4..6].copy_from_slice(&TRACE_MESSAGE.to_ne_bytes());
        bytes[16] = TableFamily::Ip as u8;
        let mut message = Writer(&mut bytes);
        message.be32(attribute::ID, 7).text(attribute::TABLE, "filter").text(attribute::CHAIN, chain);
        message.be32(attribute::KIND, libc::NFT_TRACETYPE_RULE as u32).bytes(attribute::HANDLE, &9u64.to_be_bytes());
        message.nested(attribute::VERDICT, |verdict| verdict.be32(attribute::CODE, code as u32));
        if has_headers {
            message.bytes(
                attribute::NETWORK_HEADER,
                &[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2],
            );
            message
                .bytes(attribute::TRANSPORT_HEADER, &[0, 9, 0, 80, 0, 0, 0, 5, 0, 0, 0, 0, 0x50, 2, 0, 0, 0, 0, 0, 0]);
        }
        bytes
    }

    #[test]
    fn a_run_takes_its_packet_from_its_first_message_and_ends_at_a_verdict() {
        let mut runs = Runs::default();
        let first = runs.decode(&message("FORWARD", libc::NFT_JUMP, true), Moment(1)).unwrap();
        let last = runs.decode(&message("mine", libc::NF_DROP, false), Moment(2)).unwrap();
        assert_eq!((first.verdict, last.verdict), (Verdict::Continue, Verdict::Drop));
        assert!(matches!(last.packet, TracedPacket::Syn { sequence: 5, tuple } if tuple.destination.port == 80));
        assert_eq!(
            (last.table.backend, last.base_chain.as_str(), last.chain.as_str()),
            (Backend::IptablesNft, "FORWARD", "mine")
        );
        assert_eq!(runs.decode(&message("mine", libc::NF_DROP, false), Moment(3)), None);
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn a_message_cut_before_its_verdict_gives_no_hit(length in 0usize..80) {
            let whole = message("FORWARD", libc::NF_DROP, true);
            prop_assert_eq!(Runs::default().decode(&whole[..length], Moment(1)), None);
        }
    }
}

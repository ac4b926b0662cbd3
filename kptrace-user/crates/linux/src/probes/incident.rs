//! Turns the probes' record of an incident into the engine's input. The probes copy the headers, and these are read here.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use kptrace_ebpf::{
    event::point,
    incident::{self as raw, TICK_SHIFT, flag, kind},
};
use model::{
    event::{Drop, IcmpError, OuterHeader, Place, Tunnel, TunnelKind},
    incident::{Connection, Incident, Kind, Segment, Sender},
    net::{Address, Family, Mark, Namespace, Tuple},
    report::Direction,
    time::Moment,
};
use smol_str::SmolStr;

use super::{addresses, decode};

const UDP: u8 = 17;

/// `None` too for what TCP discards in the normal run of a connection.
pub fn decode(bytes: &[u8], drop_reasons: &HashMap<u32, SmolStr>) -> Option<Incident> {
    let incident: raw::Incident = bytemuck::try_pod_read_unaligned(bytes).ok()?;
    let (time, state) = (Moment(incident.time), &incident.connection);
    let ago =
        |ticks: u32| Duration::from_nanos(u64::from(((time.0 >> TICK_SHIFT) as u32).wrapping_sub(ticks)) << TICK_SHIFT);
    let headers = incident.headers.get(..incident.headers_length.into())?;
    let (outer, packet) = (Ip::read(headers)?, Ip::read(headers.get(incident.offset.into()..)?)?);
    let kind = match incident.kind {
        kind::RETRANSMISSION => Kind::Retransmission,
        kind::GAP => Kind::Gap,
        kind::ZERO_WINDOW => Kind::ZeroWindow,
        kind::PROGRESS => Kind::Progress,
        kind::RESET => Kind::Reset,
        kind::DROP => Kind::Drop,
        kind::NEW_ENTRY => Kind::NewEntry,
        kind::UNTRANSLATED => Kind::Untranslated,
        kind::ICMP_ERROR => icmp_error(&outer)?,
        _ => return None,
    };
    let place = match incident.point {
        point::RECEIVED => Place::Received,
        point::SENT => Place::Sent,
        _ => {
            let reason = drop_reasons.get(&incident.drop_reason).filter(|_| incident.drop_reason != 0).cloned();
            let is_routine = |reason: &str| {
                ["TCP_", "SOCKET_", "QUEUE_PURGE", "PACKET_SOCK"].iter().any(|it| reason.starts_with(it))
            };
            reason.as_deref().is_none_or(|reason| !is_routine(reason)).then_some(())?;
            Place::Dropped(Drop {
                reason,
                location: addresses::code_location(incident.drop_location),
                destination_mac: None,
            })
        }
    };
    // An acknowledgement is about the other end's data.
    let about =
        usize::from(incident.sender == raw::SERVER) ^ usize::from(matches!(kind, Kind::ZeroWindow | Kind::Progress));
    let sender = state.senders[about];
    let has_handshake = state.flags & flag::HANDSHAKE_SEEN != 0;
    Some(Incident {
        time,
        kind,
        direction: if incident.sender == raw::CLIENT { Direction::Request } else { Direction::Reply },
        connection: Connection {
            tuple: decode::tuple(&state.original)?,
            translated: decode::tuple(&state.translated)?,
            sequence: has_handshake.then_some(state.sequence),
            first_seen: time - ago(state.first_seen),
            selected: decode::selected(state.selected),
        },
        sender: Sender {
            next: sender.next,
            acknowledged: sender.acknowledged,
            stuck_at: sender.stuck_at,
            stuck_since: time - ago(sender.stuck_since),
            largest_passed: sender.largest_passed,
            time_to_live: sender.time_to_live,
        },
        segment: packet.segment()?,
        tuple: packet.tuple()?,
        tunnel: (incident.offset != 0 && incident.kind != kind::ICMP_ERROR).then(|| tunnel(&outer)).flatten(),
        place,
        namespace: (incident.namespace != 0).then_some(Namespace(incident.namespace)),
        device: decode::device(&incident.device),
        input_index: incident.input_index,
        mark: Mark(incident.mark),
        conntrack: decode::conntrack(incident.conntrack),
        headers: Bytes::copy_from_slice(headers),
    })
}

/// An IP header with no options or extensions, and what follows it.
struct Ip<'a> {
    family: Family,
    header: &'a [u8],
    payload: &'a [u8],
}

impl<'a> Ip<'a> {
    fn read(bytes: &'a [u8]) -> Option<Self> {
        let family = if bytes.first()? >> 4 == 4 { Family::Ipv4 } else { Family::Ipv6 };
        let (header, payload) = bytes.split_at_checked(if family == Family::Ipv4 { 20 } else { 40 })?;
        Some(Self { family, header, payload })
    }

    /// The first of two offsets is IPv4's.
    fn at(&self, offsets: [usize; 2]) -> &[u8] {
        &self.header[offsets[usize::from(self.family == Family::Ipv6)]..]
    }

    fn tuple(&self) -> Option<Tuple> {
        let end = |ip, port| Some(Address { ip: self.family.ip(self.at(ip))?, port: be16(self.payload, port)? });
        Some(Tuple { source: end([12, 8], 0)?, destination: end([16, 24], 2)? })
    }

    /// An ICMP error quotes no more than the sequence number.
    fn segment(&self) -> Option<Segment> {
        const ACK: u8 = 0x10;
        let size = be16(self.at([2, 4]), 0)?.saturating_add(if self.family == Family::Ipv6 { 40 } else { 0 });
        let tcp_header = self.payload.get(12).map_or(20, |byte| u16::from(byte >> 4) * 4);
        Some(Segment {
            sequence: be32(self.payload, 4)?,
            acknowledged: be32(self.payload, 8).filter(|_| self.payload.get(13).is_some_and(|flags| flags & ACK != 0)),
            size,
            length: size.saturating_sub(self.header.len() as u16 + tcp_header),
            time_to_live: self.at([8, 7])[0],
        })
    }
}

fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

fn be32(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_be_bytes)
}

fn icmp_error(packet: &Ip) -> Option<Kind> {
    let &[kind, code, ..] = packet.payload else { return None };
    let error = IcmpError { sender: packet.tuple()?.source.ip, kind, code };
    Some(Kind::IcmpError { error, mtu: be16(packet.payload, 6)? })
}

fn tunnel(outer: &Ip) -> Option<Tunnel> {
    const VXLAN_HAS_NETWORK_ID: u8 = 0x08;
    let (mut tuple, id) = (outer.tuple()?, if outer.family == Family::Ipv4 { be16(outer.header, 4)? } else { 0 });
    let kind = if outer.at([9, 6])[0] != UDP {
        (tuple.source.port, tuple.destination.port) = (0, 0);
        TunnelKind::Ipip
    } else if outer.payload.get(8)? & VXLAN_HAS_NETWORK_ID != 0 && be16(outer.payload, 10)? != 0x6558 {
        TunnelKind::Vxlan
    } else {
        TunnelKind::Geneve
    };
    Some(Tunnel { kind, outer: OuterHeader { tuple, id } })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn headers_never_run_past_their_stated_length(
            bytes in prop::collection::vec(any::<u8>(), size_of::<raw::Incident>()),
            (kind, offset, headers_length) in (1..10_u8, prop_oneof![Just(0), 0..120_u16], 0..200_u16),
        ) {
            let mut incident = raw::Incident { kind, offset, headers_length, ..bytemuck::pod_read_unaligned(&bytes) };
            (incident.connection.original.version, incident.connection.translated.version) = (4, 4);
            if let Some(incident) = decode(bytemuck::bytes_of(&incident), &HashMap::new()) {
                prop_assert_eq!(incident.headers.len(), usize::from(headers_length));
                prop_assert!(incident.segment.length <= incident.segment.size);
            }
        }
    }
}
